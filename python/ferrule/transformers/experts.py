"""The module that stands in for a layer's routed experts, over GGUF weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ferrule.quant import quantized_moe
from ferrule.quant_type import QuantType
from ferrule.transformers.matrices import QuantizedMatrix, SharedWeight, quantize_matrix


class ExpertMatrices(QuantizedMatrix):
    """One projection of all the experts."""

    def forward(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        return quantized_moe(x, self.shared.packed, self.type_id, expert_ids)


class Experts(nn.Module):
    """Keeps the gate and up projections apart, since a file may give them different types.

    At first each holds only its stock `weight`, and must be replaced by `ExpertMatrices`.
    """

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.act_fn: Callable[[Tensor], Tensor] = stock.act_fn  # type: ignore[assignment]
        gate, up = stock.get_parameter("gate_up_proj").detach().chunk(2, 1)
        for name, values in (("gate_proj", gate), ("up_proj", up), ("down_proj", stock.get_parameter("down_proj"))):
            self.add_module(name, nn.ParameterDict({"weight": nn.Parameter(values, requires_grad=False)}))
        self.train(stock.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inner = self.act_fn(self.gate_proj(hidden_states, top_k_index)) * self.up_proj(hidden_states, top_k_index)
        return (self.down_proj(inner, top_k_index) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def is_stock_experts(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters(recurse=False))
    plain = all(
        type(weight) is nn.Parameter and weight.dim() == 3 and weight.element_size() in (2, 4)
        for weight in parameters.values()
    )
    return parameters.keys() == {"gate_up_proj", "down_proj"} and plain and hasattr(module, "act_fn")


def quantize_experts(stock: nn.Module, qtype: QuantType, device: torch.device | None) -> Experts | None:
    """None if a width fits no block."""
    experts = Experts(stock)
    for name in ("gate_proj", "up_proj", "down_proj"):
        values = experts.get_parameter(f"{name}.weight")
        packed = quantize_matrix(values, qtype, device or values.device)
        if packed is None:
            return None
        experts.set_submodule(name, ExpertMatrices(SharedWeight(packed)))
    return experts
