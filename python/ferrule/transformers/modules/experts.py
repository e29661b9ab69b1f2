"""A layer's routed experts, over GGUF weights or float ones, and their router."""

import torch
from torch import Tensor, nn

from ferrule.ops.elementwise import sigmoid_glu
from ferrule.ops.linear import linear
from ferrule.ops.moe import moe_combine, moe_route
from ferrule.ops.quant import quantized_moe
from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType
from ferrule.transformers.extension import Extension, is_watched, suits_kernels, vendor_wins_prefill
from ferrule.transformers.modules.mlp import glu
from ferrule.transformers.modules.projections import FEW_TOKENS, apply_linear
from ferrule.transformers.modules.quantized import QuantizedMatrix, SharedWeight, quantize_matrix

_MAX_GROUPS = 256
# Up to here a step can be replayed. Beyond, PyTorch's fp32 product is the faster.
_ROUTED_TOKENS = 256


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
        self.act_fn = stock.get_submodule("act_fn")
        gate, up = stock.get_parameter("gate_up_proj").detach().chunk(2, 1)
        for name, values in (("gate_proj", gate), ("up_proj", up), ("down_proj", stock.get_parameter("down_proj"))):
            self.add_module(name, nn.ParameterDict({"weight": nn.Parameter(values, requires_grad=False)}))
        self.train(stock.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inner = glu(self.act_fn, self.gate_proj(hidden_states, top_k_index), self.up_proj(hidden_states, top_k_index))
        return moe_combine(self.down_proj(inner, top_k_index), top_k_weights)


class FloatExperts(Extension):
    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    act_fn: nn.Module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # With about one token for each expert, none of their bytes is read much more than once.
        is_few = len(hidden_states) <= FEW_TOKENS or top_k_index.numel() <= 2 * len(self.down_proj)
        # Expert parallelism comes as hooks, and gives ids past the table.
        is_plain = suits_kernels(hidden_states) and self.down_proj.dtype == hidden_states.dtype and not is_watched(self)
        if not is_plain or (vendor_wins_prefill(hidden_states) and not is_few):
            return self.stock_class.forward(self, hidden_states, top_k_index, top_k_weights)
        qtype = FLOAT_TYPES[hidden_states.dtype]
        inner = glu(self.act_fn, *quantized_moe(hidden_states, self.gate_up_proj, qtype, top_k_index).chunk(2, -1))
        return moe_combine(quantized_moe(inner, self.down_proj, qtype, top_k_index), top_k_weights)


class FusedRouter(Extension):
    """The softmax of the best experts, as in Qwen3. One without `norm_topk_prob` always normalises."""

    weight: nn.Parameter
    top_k: int

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not suits_kernels(hidden_states):
            return self.stock_class.forward(self, hidden_states)
        logits = linear(hidden_states.reshape(-1, hidden_states.shape[-1]), self.weight)
        return logits, *moe_route(logits, self.top_k, normalize=getattr(self, "norm_topk_prob", True))


class GroupedRouter(Extension):
    """DeepSeek's, in fp32: V2's softmax, or V3's sigmoids with a bias."""

    weight: nn.Parameter
    top_k: int
    num_group: int
    topk_group: int
    routed_scaling_factor: float
    norm_topk_prob: bool

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bias = getattr(self, "e_score_correction_bias", None)
        method = getattr(self, "topk_method", "group_limited_greedy")
        groups, top_groups = (1, 1) if method == "greedy" else (self.num_group, self.topk_group)
        is_known = method in ("greedy", "group_limited_greedy") and groups and top_groups
        fits = is_known and groups <= _MAX_GROUPS and self.top_k <= len(self.weight) // groups * top_groups
        if not (fits and suits_kernels(hidden_states)):
            return self.stock_class.forward(self, hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1]).float()
        logits = linear(x, self.weight) if len(x) <= _ROUTED_TOKENS else x @ self.weight.float().T
        weights, ids = moe_route(
            logits,
            self.top_k,
            normalize=bias is not None and bool(self.norm_topk_prob),
            sigmoid=bias is not None,
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            scale=self.routed_scaling_factor,
        )
        return logits, weights, ids


class GatedSharedExpertBlock(Extension):
    """Routed experts, and one for all tokens behind a gate of its own, as in Qwen3-Next."""

    gate: nn.Module
    experts: nn.Module
    shared_expert: nn.Module
    shared_expert_gate: nn.Module

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not suits_kernels(hidden_states):
            return self.stock_class.forward(self, hidden_states)
        x = hidden_states.flatten(0, -2)
        shared = self.shared_expert(x)
        _, weights, ids = self.gate(x)
        gated = sigmoid_glu(apply_linear(self.shared_expert_gate, x).expand_as(shared), shared)
        return (self.experts(x, ids, weights) + gated).view_as(hidden_states)


def is_stock_experts(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters(recurse=False))
    plain = all(
        type(weight) is nn.Parameter and weight.dim() == 3 and weight.element_size() in (2, 4)
        for weight in parameters.values()
    )
    return parameters.keys() == {"gate_up_proj", "down_proj"} and plain and "act_fn" in module._modules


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
