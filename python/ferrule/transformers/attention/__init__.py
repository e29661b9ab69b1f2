"""Ferrule as an implementation of the attention and mask interfaces of Transformers."""
