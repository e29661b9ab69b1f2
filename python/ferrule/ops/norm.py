"""The RMSNorm family, and LayerNorm. Each op works along the last axis."""

from typing import Literal

import torch
from torch import Tensor

from ferrule.ops._arguments import number_of, pair
from ferrule.ops._fakes import derive_fakes
from ferrule.ops._fallback import fallback
from ferrule.ops._gating import ACTIVATIONS, ROUTES, activated, split_route
from ferrule.ops._inference import call, call_with_grad, needs_grad, write, write_pair
from ferrule.runtime.library import ops

# Looking an overload up on each call would cost a microsecond.
_rms_norm = ops.rms_norm.default
_rms_norm_into = ops.rms_norm_into.default
_add_rms_norm = ops.add_rms_norm.default
_add_rms_norm_into = ops.add_rms_norm_into.default
_add_rms_norm_ = ops.add_rms_norm_.default
_gated_rms_norm = ops.gated_rms_norm.default
_gated_rms_norm_into = ops.gated_rms_norm_into.default
_layer_norm = ops.layer_norm.default
_layer_norm_into = ops.layer_norm_into.default


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """`x * rsqrt(mean(x ** 2) + eps) * (weight_offset + weight)`, rounded once.

    Gemma passes its stored weight and `weight_offset=1`. With `weight=None` nothing is scaled. `out` may be `x`.
    """
    if out is not None:
        return write(_rms_norm_into, out, x, weight, eps, weight_offset)
    if needs_grad(x, weight):  # `call`, written out, since at decode sizes a frame counts.
        return call_with_grad(_rms_norm, x, weight, eps, weight_offset)
    return _rms_norm(x, weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(total, ...), total)`, where `total = x + residual`."""
    arguments = x, residual, weight, eps, weight_offset
    if out is None:
        return call(_add_rms_norm, *arguments)
    return write_pair(_add_rms_norm_into, pair("add_rms_norm", out), *arguments)


def add_rms_norm_(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> None:
    """`add_rms_norm` in place: the norm goes to `x`, and the sum to `residual`."""
    if needs_grad(x, residual, weight):
        add_rms_norm(x, residual, weight, eps, weight_offset=weight_offset, out=(x, residual))
    else:
        _add_rms_norm_(x, residual, weight, eps, weight_offset)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    activation: Literal["silu", "sigmoid"] = "silu",
    norm_before_gate: bool = True,
    group_size: int | None = None,
    route: Literal["auto", "fused", "split"] = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """`rms_norm(x, weight) * activation(gate)`, rounded once, or `rms_norm(x * activation(gate), weight)`.

    `group_size` takes the mean over each run of that many channels. The split route runs the norm, the activation and
    the multiplication as three kernels; it serves the default order, without groups.
    """
    options = (
        eps,
        number_of("gated_rms_norm", "activation", activation, ACTIVATIONS),
        norm_before_gate,
        group_size,
        number_of("gated_rms_norm", "route", route, ROUTES),
    )
    if out is not None:
        return write(_gated_rms_norm_into, out, x, gate, weight, *options)
    if needs_grad(x, gate, weight):
        return call_with_grad(_gated_rms_norm, x, gate, weight, *options)
    return _gated_rms_norm(x, gate, weight, *options)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`(x - mean(x)) * rsqrt(var(x) + eps) * (weight_offset + weight) + bias`, rounded once.

    With `weight=None` nothing is scaled. `out` may be `x`.
    """
    arguments = x, weight, bias, eps, weight_offset
    return call(_layer_norm, *arguments) if out is None else write(_layer_norm_into, out, *arguments)


derive_fakes("rms_norm", "add_rms_norm", "add_rms_norm_", "gated_rms_norm", "layer_norm")


def _normalised(values: Tensor, eps: float) -> Tensor:
    values = values.float().contiguous()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)


def norm_of(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """In fp32."""
    return _normalised(x, eps) if weight is None else _normalised(x, eps) * (weight.float() + weight_offset)


@fallback("rms_norm")
def _rms_norm_fallback(out: Tensor, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    out.copy_(norm_of(x, weight, eps, weight_offset))


@fallback("add_rms_norm")
def _add_rms_norm_fallback(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> None:
    total.copy_(x + residual)
    _rms_norm_fallback(out, total, weight, eps, weight_offset)


@fallback("add_rms_norm_")
def _add_rms_norm_in_place_fallback(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> None:
    _add_rms_norm_fallback(x, residual, x, residual, weight, eps, weight_offset)


@fallback("gated_rms_norm")
def _gated_rms_norm_fallback(
    out: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    activation: int,
    norm_before_gate: bool,
    group_size: int | None,
    route: int,
) -> str | None:
    if gate is not None and ROUTES[route] == "split":
        split_route(out, gate, activation, lambda to: _rms_norm_fallback(to, x, weight, eps, 0))
        return "split: pytorch"
    values = x.float() if gate is None or norm_before_gate else x.float() * activated(gate, activation)
    if group_size is not None:
        values = values.reshape(x.numel() // group_size, group_size)
    values = _normalised(values, eps).reshape(x.shape)
    if weight is not None:
        values = values * weight.float()
    out.copy_(values * activated(gate, activation) if gate is not None and norm_before_gate else values)
    return None


@fallback("layer_norm")
def _layer_norm_fallback(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, weight_offset: float
) -> None:
    centred = x.float().contiguous()
    for _ in range(2):  # The second pass removes the rounding error of a large mean.
        centred = centred - centred.mean(-1, keepdim=True)
    values = norm_of(centred, weight, eps, weight_offset)
    out.copy_(values if bias is None else values + bias.float())
