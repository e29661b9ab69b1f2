"""The activations of a gate, and the routes of the gated norm."""

from collections.abc import Callable

import torch
from torch import Tensor

# In the order of ferrule::Activation and ferrule::Route.
ACTIVATIONS = ("silu", "sigmoid")
ROUTES = ("auto", "fused", "split")


def activated(gate: Tensor, activation: int) -> Tensor:
    """In fp32. PyTorch's own sigmoid is zero from -89 down, where SiLU is still a normal number."""
    values = gate.float()
    power = torch.exp(-values.abs())
    sigmoid = torch.where(values < 0, power, 1.0) / (1 + power)
    return sigmoid * values if ACTIVATIONS[activation] == "silu" else sigmoid


def split_route(out: Tensor, gate: Tensor, activation: int, write_norm: Callable[[Tensor], object]) -> None:
    # The activation goes first, since `out` may be the gate.
    factors = torch.nn.functional.silu(gate) if ACTIVATIONS[activation] == "silu" else torch.sigmoid(gate)
    write_norm(out)
    out.mul_(factors)
