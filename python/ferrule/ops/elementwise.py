"""Elementwise ops, computed in fp32. The result has the first argument's shape and dtype, and the others broadcast."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ferrule.ops._arguments import number_of
from ferrule.ops._fakes import derive_fakes
from ferrule.ops._fallback import fallback
from ferrule.ops._gating import ACTIVATIONS, activated
from ferrule.ops._inference import call, write
from ferrule.runtime.library import ops

# In the order of ferrule::Activation.
KINDS = (*ACTIVATIONS, "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "tanh")

_activation = ops.activation.default
_activation_into = ops.activation_into.default
_glu = ops.glu.default
_glu_into = ops.glu_into.default
_swiglu = ops.swiglu.default
_swiglu_into = ops.swiglu_into.default
_geglu = ops.geglu.default
_geglu_into = ops.geglu_into.default
_sigmoid_glu = ops.sigmoid_glu.default
_sigmoid_glu_into = ops.sigmoid_glu_into.default
_multiply_add = ops.multiply_add.default
_multiply_add_into = ops.multiply_add_into.default


def activation(x: Tensor, kind: str, *, out: Tensor | None = None) -> Tensor:
    """`kind` is "silu", "sigmoid", "gelu" (with erf), "gelu_tanh", "quick_gelu", "relu", "relu2" or "tanh"."""
    number = number_of("activation", "kind", kind, KINDS)
    return call(_activation, x, number) if out is None else write(_activation_into, out, x, number)


def glu(
    gate: Tensor,
    up: Tensor,
    kind: str = "silu",
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(min(gate, limit), kind) * (clamp(up, -limit, limit) + up_offset)`

    `alpha` is only for "silu", which becomes `g * sigmoid(alpha * g)`. gpt-oss has `alpha=1.702, limit=7, up_offset=1`.
    """
    arguments = gate, up, number_of("glu", "kind", kind, KINDS), alpha, limit, up_offset
    return call(_glu, *arguments) if out is None else write(_glu_into, out, *arguments)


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


derive_fakes("activation", "glu", "swiglu", "geglu", "sigmoid_glu", "multiply_add")


def _sigmoid(x: Tensor) -> Tensor:
    return activated(x, ACTIVATIONS.index("sigmoid"))


_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: _sigmoid(x) * x,
    "sigmoid": _sigmoid,
    "gelu": lambda x: torch.erfc(-math.sqrt(0.5) * x) / 2 * x,  # 1 + erf would cancel in the negative tail.
    "gelu_tanh": lambda x: _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)) * x,
    "quick_gelu": lambda x: _sigmoid(1.702 * x) * x,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "tanh": torch.tanh,
}


@fallback("activation")
def _activation_fallback(out: Tensor, x: Tensor, kind: int) -> None:
    out.copy_(_FORMULAS[KINDS[kind]](x.float()))


@fallback("glu")
def _glu_fallback(
    out: Tensor, gate: Tensor, up: Tensor, kind: int, alpha: float = 1, limit: float | None = None, up_offset: float = 0
) -> None:
    gate, up = gate.float(), up.float()
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    gated = _FORMULAS[KINDS[kind]](gate) if alpha == 1 else _sigmoid(alpha * gate) * gate
    out.copy_(gated * (up + up_offset if up_offset else up))


fallback("swiglu")(partial(_glu_fallback, kind=KINDS.index("silu")))
fallback("geglu")(partial(_glu_fallback, kind=KINDS.index("gelu_tanh")))
fallback("sigmoid_glu")(partial(_glu_fallback, kind=KINDS.index("sigmoid")))


@fallback("multiply_add")
def _multiply_add_fallback(out: Tensor, x: Tensor, factor: Tensor | None, addend: Tensor | None) -> None:
    product = x.float() if factor is None else x.float() * factor.float()
    out.copy_(product if addend is None else product + addend.float())
