"""Whole models, original and accelerated, each in a process of its own. `ferrule compare` is its front."""
