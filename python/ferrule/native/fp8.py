from typing import Any

import torch
from torch import Tensor

from ferrule.native.fallback import fallback
from ferrule.native.norm import NORM_OPTIONS, activated, norm_of
from ferrule.ops.norm import ACTIVATIONS

_LARGEST = 448.0
_RESULTS = "Tensor(a!) q, Tensor(b!)? new_scale"
_SCALING = "Tensor? scale, int per, int group_size, float scale_ub, Tensor? stored_scale_ub"


def _spans(values: Tensor, scale: Tensor) -> Tensor:
    """A row for each scale."""
    return values.reshape(scale.numel(), values.numel() // max(scale.numel(), 1))


def encode(q: Tensor, x: Tensor, scale: Tensor) -> None:
    quotients = (_spans(x.float(), scale) / scale.reshape(-1, 1)).clamp(-_LARGEST, _LARGEST)
    q.copy_(torch.where(quotients.isnan(), torch.nan, quotients).reshape(q.shape))


def _measure(scale: Tensor, x: Tensor, bound: float, stored_bound: Tensor | None) -> None:
    sizes = _spans(x.float().abs().nan_to_num(0, 0, 0), scale)
    largest = sizes.amax(-1) if x.numel() else sizes.sum(-1)
    largest = largest.clamp(max=bound) if stored_bound is None else largest.fmin(stored_bound.float().reshape(1))
    # By a tensor, since a GPU divides by a number through its reciprocal.
    scale.copy_((largest / torch.full_like(largest, _LARGEST)).clamp(min=1 / (_LARGEST * 512)).reshape(scale.shape))


@fallback("quantize_fp8", f"{_RESULTS}, Tensor x, {_SCALING}")
def quantize_fp8(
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
        encode(q, x, new_scale)
    elif scale is not None:
        encode(q, x, scale)


@fallback("rms_norm_fp8", f"{_RESULTS}, Tensor x, Tensor? gate, {NORM_OPTIONS}, {_SCALING}")
def rms_norm_fp8(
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
    quantize_fp8(q, new_scale, values.to(x.dtype), *scaling)


@fallback("add_rms_norm_fp8_", f"{_RESULTS}, Tensor x, Tensor(c!) residual, {NORM_OPTIONS}, {_SCALING}")
def add_rms_norm_fp8_(q: Tensor, new_scale: Tensor | None, x: Tensor, residual: Tensor, *options: Any) -> None:
    rms_norm_fp8(q, new_scale, residual.add_(x), None, *options)


@fallback("concat_quantize_fp8", "Tensor(a!) q, Tensor q_nope, Tensor q_rope, Tensor scale")
def concat_quantize_fp8(q: Tensor, q_nope: Tensor, q_rope: Tensor, scale: Tensor) -> None:
    encode(q, torch.cat((q_nope, q_rope), -1), scale)
