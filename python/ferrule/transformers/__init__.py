"""Ferrule inside Transformers models. `ferrule.load` and `ferrule.accelerate` are the way in."""
