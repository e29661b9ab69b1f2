"""The loop of `generate`, and its replayed decode steps."""
