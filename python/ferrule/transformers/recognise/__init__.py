"""Finds out what a module computes, from its structure and from probe inputs."""
