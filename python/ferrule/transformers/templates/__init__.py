"""Limits on the chat templates that come with a model."""
