"""Quantises the matrices of any module."""

from ferrule.transformers.quantize.mixes import Mix, mix_of
from ferrule.transformers.quantize.packing import quantize_matrices
from ferrule.transformers.quantize.request import warn_if_unmet

__all__ = ["Mix", "mix_of", "quantize_matrices", "warn_if_unmet"]
