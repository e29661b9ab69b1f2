"""Quantisation to float8_e4m3fn, where `x ~ q * scale`. Scales are float32."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ferrule.ops._arguments import number_of, pair
from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback
from ferrule.ops._gating import ACTIVATIONS, activated
from ferrule.ops._inference import call, call_with_grad, needs_grad, write, write_pair
from ferrule.ops.norm import norm_of
from ferrule.runtime.library import ops

Per = Literal["tensor", "token", "group"]
Quantized = tuple[Tensor, Tensor]

# In the order of ferrule::ScalePer.
PERS = ("tensor", "token", "group")

_quantize = ops.quantize_fp8.default, ops.quantize_fp8_into.default
_norm = ops.rms_norm_fp8.default, ops.rms_norm_fp8_into.default
_add_norm = ops.add_rms_norm_fp8_.default, ops.add_rms_norm_fp8_into.default
_concat = ops.concat_quantize_fp8.default
_concat_into = ops.concat_quantize_fp8_into.default

_LARGEST = 448.0


def _scaling(
    op: str, scale: Tensor | None, per: Per, group_size: int, scale_ub: float | Tensor | None
) -> tuple[Any, ...]:
    """The arguments with which each of the compiled ops ends."""
    if isinstance(scale_ub, Tensor):
        return scale, number_of(op, "per", per, PERS), group_size, math.inf, scale_ub
    return scale, number_of(op, "per", per, PERS), group_size, math.inf if scale_ub is None else scale_ub, None


def _targets(op: str, out: Quantized, scale: Tensor | None) -> Quantized:
    q, scale_out = pair(op, out)
    if isinstance(scale, Tensor) and (scale_out.shape, scale_out.dtype, scale_out.device) != (
        scale.shape,
        scale.dtype,
        scale.device,
    ):
        raise ValueError(
            f"{op}: out[1] must be like the given scale, {scale.dtype} {list(scale.shape)} on {scale.device}, "
            f"got {scale_out.dtype} {list(scale_out.shape)} on {scale_out.device}"
        )
    return q, scale_out


def _run(
    op: str,
    forms: tuple[Callable[..., Any], ...],
    inputs: tuple[Any, ...],
    scaling: tuple[Any, ...],
    out: Quantized | None,
) -> Quantized:
    making, into = forms
    scale = scaling[0]
    arguments = inputs + scaling
    if out is None:
        q, new_scale = call(making, *arguments)
        return q, new_scale if scale is None else scale

    q, scale_out = _targets(op, out, scale)
    if scale is not None:
        write(lambda codes, *rest: into(codes, None, *rest), q, *arguments)
        return q, scale if scale_out is scale else scale_out.copy_(scale)
    return write_pair(into, (q, scale_out), *arguments)


def quantize_fp8(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    per: Per = "tensor",
    group_size: int = 128,
    scale_ub: float | Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """`(q, scale)`, where `q` is `x / scale`, clamped to ±448 and rounded to nearest even.

    A given scale is used as it is, and its shape says what it is per. Otherwise it is `min(amax, scale_ub) / 448`, and
    at least `1 / (448 * 512)`.
    """
    return _run("quantize_fp8", _quantize, (x,), _scaling("quantize_fp8", scale, per, group_size, scale_ub), out)


def rms_norm_fp8(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    per: Per = "token",
    group_size: int = 128,
    scale_ub: float | Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """`quantize_fp8` of `rms_norm`, or with a gate of `gated_rms_norm`, with the same bits and nothing in between."""
    scaling = _scaling("rms_norm_fp8", scale, per, group_size, scale_ub)
    return _run("rms_norm_fp8", _norm, (x, gate, weight, eps, weight_offset), scaling, out)


def add_rms_norm_fp8_(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    per: Per = "token",
    group_size: int = 128,
    scale_ub: float | Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Adds `x` to `residual` in place, and returns `rms_norm_fp8(residual, ...)`."""
    op = "add_rms_norm_fp8_"
    scaling = _scaling(op, scale, per, group_size, scale_ub)
    if not (needs_grad(x, residual, weight, *scaling) and isinstance(x, Tensor) and isinstance(residual, Tensor)):
        return _run(op, _add_norm, (x, residual, weight, eps, weight_offset), scaling, out)

    # Autograd must see the residual change, so the op adds to a copy.
    def making(x: Tensor, residual: Tensor, *rest: Any) -> Any:
        return _add_norm[0](x, residual.clone(), *rest)

    def into(q: Tensor, new_scale: Tensor | None, x: Tensor, residual: Tensor, *rest: Any) -> None:
        _add_norm[1](q, new_scale, x, residual.clone(), *rest)

    result = _run(op, (making, into), (x, residual, weight, eps, weight_offset), scaling, out)
    residual.copy_(call_with_grad(lambda a, b: a + b, x, residual))
    return result


def concat_quantize_fp8(q_nope: Tensor, q_rope: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The codes of `torch.cat((q_nope, q_rope), -1)` under a given scale."""
    if out is not None:
        return write(_concat_into, out, q_nope, q_rope, scale)
    return call(_concat, q_nope, q_rope, scale)


@fake("quantize_fp8", "rms_norm_fp8", "add_rms_norm_fp8_")
def _codes_and_scale_fake(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    scale, per, group_size, _, _ = arguments[-5:]
    if scale is not None:
        shape = [0]
    elif PERS[per] == "tensor":
        shape = [1]
    else:
        shape = [*x.shape[:-1], x.shape[-1] // group_size if PERS[per] == "group" and group_size > 0 else 1]
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(shape, dtype=torch.float32)


@fake("concat_quantize_fp8")
def _concat_quantize_fp8_fake(q_nope: Tensor, q_rope: Tensor, scale: Tensor) -> Tensor:
    return q_nope.new_empty([*q_nope.shape[:-1], q_nope.shape[-1] + q_rope.shape[-1]], dtype=torch.float8_e4m3fn)


def _spans(values: Tensor, scale: Tensor) -> Tensor:
    """A row for each scale."""
    return values.reshape(scale.numel(), values.numel() // max(scale.numel(), 1))


def write_codes(q: Tensor, x: Tensor, scale: Tensor) -> None:
    quotients = (_spans(x.float(), scale) / scale.reshape(-1, 1)).clamp(-_LARGEST, _LARGEST)
    q.copy_(torch.where(quotients.isnan(), torch.nan, quotients).reshape(q.shape))


def _measure(scale: Tensor, x: Tensor, bound: float, stored_bound: Tensor | None) -> None:
    sizes = _spans(x.float().abs().nan_to_num(0, 0, 0), scale)
    largest = sizes.amax(-1) if x.numel() else sizes.sum(-1)
    largest = largest.clamp(max=bound) if stored_bound is None else largest.fmin(stored_bound.float().reshape(1))
    # By a tensor, since a GPU divides by a number through its reciprocal.
    scale.copy_((largest / torch.full_like(largest, _LARGEST)).clamp(min=1 / (_LARGEST * 512)).reshape(scale.shape))


@fallback("quantize_fp8")
def _quantize_fp8_fallback(
    q: Tensor,
    new_scale: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    per: int,
    group_size: int,
    scale_ub: float,
    stored_scale_ub: Tensor | None,
) -> None:
    if new_scale is not None:
        _measure(new_scale, x, scale_ub, stored_scale_ub)
        write_codes(q, x, new_scale)
    elif scale is not None:
        write_codes(q, x, scale)


@fallback("rms_norm_fp8")
def _rms_norm_fp8_fallback(
    q: Tensor,
    new_scale: Tensor | None,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    *scaling: Any,
) -> None:
    values = norm_of(x, weight, eps, weight_offset)
    if gate is not None:
        values = values * activated(gate, ACTIVATIONS.index("silu"))
    _quantize_fp8_fallback(q, new_scale, values.to(x.dtype), *scaling)


@fallback("add_rms_norm_fp8_")
def _add_rms_norm_fp8_in_place_fallback(
    q: Tensor, new_scale: Tensor | None, x: Tensor, residual: Tensor, *options: Any
) -> None:
    _rms_norm_fp8_fallback(q, new_scale, residual.add_(x), None, *options)


@fallback("concat_quantize_fp8")
def _concat_quantize_fp8_fallback(q: Tensor, q_nope: Tensor, q_rope: Tensor, scale: Tensor) -> None:
    write_codes(q, torch.cat((q_nope, q_rope), -1), scale)
