import torch
from torch import Tensor

from ferrule.native.fallback import fallback

_OPTIONS = "Tensor? weight, float eps, float weight_offset"


@fallback("rms_norm", f"Tensor(a!) out, Tensor x, {_OPTIONS}")
def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    values = x.float().contiguous()
    result = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    out.copy_(result if weight is None else result * (weight.float() + weight_offset))


@fallback("add_rms_norm", f"Tensor(a!) out, Tensor(b!) total, Tensor x, Tensor residual, {_OPTIONS}")
def add_rms_norm(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> None:
    total.copy_(x + residual)
    rms_norm(out, total, weight, eps, weight_offset)


@fallback("add_rms_norm_", f"Tensor(a!) x, Tensor(b!) residual, {_OPTIONS}")
def add_rms_norm_(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    add_rms_norm(x, residual, x, residual, weight, eps, weight_offset)
