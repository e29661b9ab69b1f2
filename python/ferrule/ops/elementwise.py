"""Elementwise ops, computed in fp32. The result has the first argument's shape and dtype, and the others broadcast."""

import math

from torch import Tensor

from ferrule.ops._fakes import derive_fakes
from ferrule.ops._fallback import fallback
from ferrule.ops._gating import ACTIVATIONS, activated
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


derive_fakes("swiglu", "geglu", "sigmoid_glu", "multiply_add")


@fallback("swiglu")
def _swiglu_fallback(out: Tensor, gate: Tensor, up: Tensor) -> None:
    out.copy_(activated(gate, ACTIVATIONS.index("silu")) * up.float())


@fallback("geglu")
def _geglu_fallback(out: Tensor, gate: Tensor, up: Tensor) -> None:
    x = gate.float()
    sigmoid = activated(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3), ACTIVATIONS.index("sigmoid"))
    out.copy_(sigmoid * x * up.float())


@fallback("sigmoid_glu")
def _sigmoid_glu_fallback(out: Tensor, gate: Tensor, up: Tensor) -> None:
    out.copy_(activated(gate, ACTIVATIONS.index("sigmoid")) * up.float())


@fallback("multiply_add")
def _multiply_add_fallback(out: Tensor, x: Tensor, factor: Tensor | None, addend: Tensor | None) -> None:
    product = x.float() if factor is None else x.float() * factor.float()
    out.copy_(product if addend is None else product + addend.float())
