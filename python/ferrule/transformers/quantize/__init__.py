"""Quantises the matrices of any module."""

from ferrule.transformers.quantize.packing import quantize_matrices
from ferrule.transformers.quantize.request import block_type, warn_if_unmet

__all__ = ["block_type", "quantize_matrices", "warn_if_unmet"]
