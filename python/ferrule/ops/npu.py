"""The norms on Ascend NPUs, through torch_npu's own ops. Only a call with `npu` tensors imports this.

Each function takes the arguments of the op's fallback, and returns the name of what it ran, or None if the call
is the fallback's to serve.
"""

from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor

from ferrule.ops._gating import ROUTES, split_route

_MAX_RANK = 8


def _within_rank(x: Tensor) -> Tensor:
    return x if x.dim() <= _MAX_RANK else x.reshape(-1, x.shape[-1])


def _store(out: Tensor, values: Tensor) -> None:
    out.copy_(values if values.dim() == out.dim() else values.reshape(out.shape))


def _gamma(x: Tensor, weight: Tensor | None) -> Tensor:
    return torch.ones(x.shape[-1], dtype=x.dtype, device=x.device) if weight is None else weight


def _takes_weight(x: Tensor, weight: Tensor | None, weight_offset: float, offset_of_op: float) -> bool:
    """Whether an op that adds `offset_of_op` can have the weight as it is."""
    return offset_of_op == 0 if weight is None else weight.dtype == x.dtype and weight_offset == offset_of_op


def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> str:
    if x.numel() == 0:
        return "empty"
    rows = _within_rank(x)
    if _takes_weight(x, weight, weight_offset, 1):
        _store(out, torch_npu.npu_gemma_rms_norm(rows, weight, eps)[0])
        return "npu_gemma_rms_norm"
    if weight is None or _takes_weight(x, weight, weight_offset, 0):
        _store(out, torch_npu.npu_rms_norm(rows, _gamma(x, weight), eps)[0])
    else:  # Rounding the weight to x's dtype would cost more than the contract's error.
        _store(out, torch_npu.npu_rms_norm(rows.float(), weight.float() + weight_offset, eps)[0])
    return "npu_rms_norm"


def add_rms_norm(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> str:
    if x.numel() == 0:
        return "empty"
    if not _takes_weight(x, weight, weight_offset, 0):
        total.copy_(x + residual)
        return "add + " + rms_norm(out, total, weight, eps, weight_offset)
    y, _, summed = torch_npu.npu_add_rms_norm(_within_rank(x), _within_rank(residual), _gamma(x, weight), eps)
    _store(out, y)
    _store(total, summed)
    return "npu_add_rms_norm"


def add_rms_norm_(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> str:
    return add_rms_norm(x, residual, x, residual, weight, eps, weight_offset)


def gated_rms_norm(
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
    if group_size not in (None, x.shape[-1]):
        return None
    if gate is None:
        return rms_norm(out, x, weight, eps, 0)
    if not norm_before_gate or ROUTES[route] == "fused":
        return None
    split_route(out, gate, activation, lambda to: rms_norm(to, x, weight, eps, 0))
    return "split: activation + npu_rms_norm + multiply"


ROUTINES: dict[str, Callable[..., str | None]] = {
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "add_rms_norm_": add_rms_norm_,
    "gated_rms_norm": gated_rms_norm,
}
