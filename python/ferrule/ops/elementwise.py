"""Elementwise ops, computed in fp32. The result has the first argument's shape and dtype, and the others broadcast."""

from torch import Tensor

from ferrule.ops._inference import call, write
from ferrule.runtime.library import ops

_swiglu = ops.swiglu.default
_swiglu_into = ops.swiglu_into.default
_geglu = ops.geglu.default
_geglu_into = ops.geglu_into.default
_sigmoid_glu = ops.sigmoid_glu.default
_sigmoid_glu_into = ops.sigmoid_glu_into.default
_multiply_add = ops.multiply_add.default
_multiply_add_into = ops.multiply_add_into.default


def swiglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`"""
    return call(_swiglu, gate, up) if out is None else write(_swiglu_into, out, gate, up)


def geglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`"""
    return call(_geglu, gate, up) if out is None else write(_geglu_into, out, gate, up)


def sigmoid_glu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sigmoid(gate) * up`"""
    return call(_sigmoid_glu, gate, up) if out is None else write(_sigmoid_glu_into, out, gate, up)


def multiply_add(
    x: Tensor, factor: Tensor | None = None, addend: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`x * factor + addend`, without whichever is None."""
    return call(_multiply_add, x, factor, addend) if out is None else write(_multiply_add_into, out, x, factor, addend)
