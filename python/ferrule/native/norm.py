from collections.abc import Callable

import torch
from torch import Tensor

from ferrule.native.fallback import fallback
from ferrule.ops.norm import ACTIVATIONS, ROUTES

NORM_OPTIONS = "Tensor? weight, float eps, float weight_offset"


def _normalised(values: Tensor, eps: float) -> Tensor:
    values = values.float().contiguous()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)


def activated(gate: Tensor, activation: int) -> Tensor:
    """In fp32. PyTorch's own sigmoid is zero from -89 down, where SiLU is still a normal number."""
    values = gate.float()
    power = torch.exp(-values.abs())
    sigmoid = torch.where(values < 0, power, 1.0) / (1 + power)
    return sigmoid * values if ACTIVATIONS[activation] == "silu" else sigmoid


def norm_of(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """In fp32."""
    return _normalised(x, eps) if weight is None else _normalised(x, eps) * (weight.float() + weight_offset)


def split_route(out: Tensor, gate: Tensor, activation: int, write_norm: Callable[[Tensor], object]) -> None:
    # The activation goes first, since `out` may be the gate.
    factors = torch.nn.functional.silu(gate) if ACTIVATIONS[activation] == "silu" else torch.sigmoid(gate)
    write_norm(out)
    out.mul_(factors)


@fallback("rms_norm", f"Tensor(a!) out, Tensor x, {NORM_OPTIONS}")
def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    out.copy_(norm_of(x, weight, eps, weight_offset))


@fallback("add_rms_norm", f"Tensor(a!) out, Tensor(b!) total, Tensor x, Tensor residual, {NORM_OPTIONS}")
def add_rms_norm(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> None:
    total.copy_(x + residual)
    rms_norm(out, total, weight, eps, weight_offset)


@fallback("add_rms_norm_", f"Tensor(a!) x, Tensor(b!) residual, {NORM_OPTIONS}")
def add_rms_norm_(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    add_rms_norm(x, residual, x, residual, weight, eps, weight_offset)


@fallback(
    "gated_rms_norm",
    "Tensor(a!) out, Tensor x, Tensor? gate, Tensor? weight, float eps, int activation, bool norm_before_gate, "
    "int? group_size, int route",
)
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
    if gate is not None and ROUTES[route] == "split":
        split_route(out, gate, activation, lambda to: rms_norm(to, x, weight, eps, 0))
        return "split: pytorch"
    values = x.float() if gate is None or norm_before_gate else x.float() * activated(gate, activation)
    if group_size is not None:
        values = values.reshape(x.numel() // group_size, group_size)
    values = _normalised(values, eps).reshape(x.shape)
    if weight is not None:
        values = values * weight.float()
    out.copy_(values * activated(gate, activation) if gate is not None and norm_before_gate else values)
    return None
