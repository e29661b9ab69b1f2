"""Routed experts on GGUF weights."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ferrule.ops.packed import pack
from ferrule.vllm.gguf.store import Store
from ferrule.vllm.gguf.weights import add_weight, blocks_of
from ferrule.vllm.layers.experts import Stack, gate_and_up, run_experts, unsupported_reason


class GgufExpertsMethod(FusedMoEMethodBase):
    """Serves one layer. Each of its three projections may have a type of its own."""

    def __init__(self, name: str, store: Store, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.name, self._store = name, store
        self.stacks: list[Stack] = []

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **notes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        shapes = {"w13": ((1 + self.moe.is_act_and_mul) * inner, hidden_size), "w2": (hidden_size, inner)}
        for name, (rows, width) in shapes.items():
            add_weight(layer, f"{name}_weight", self._store, (num_experts, rows, width), params_dtype, **notes)
            if self.moe.has_bias:
                bias = nn.Parameter(torch.zeros(num_experts, rows, dtype=params_dtype), requires_grad=False)
                vars(bias).update(notes)
                layer.register_parameter(f"{name}_bias", bias)

    def _stack(self, weight: Tensor, bias: Tensor | None) -> Stack:
        (qtype, data), *others = blocks_of(weight, self.name)
        if others:
            raise ValueError(f"the experts of {self.name} must all have one type")
        packed = pack(data.view(*weight.shape[:2], -1).to(weight.device), qtype)
        return Stack(packed, qtype.value, None if bias is None else bias.contiguous())

    def process_weights_after_loading(self, layer: Any) -> None:
        if reason := unsupported_reason(layer):
            raise ValueError(f"{self.name} cannot be served from a GGUF file: {reason}")
        weights = [*gate_and_up(layer, layer.w13_weight, 1), layer.w2_weight]
        biases = [*gate_and_up(layer, layer.w13_bias, 1), layer.w2_bias] if self.moe.has_bias else [None] * len(weights)
        self.stacks = list(map(self._stack, weights, biases))
        del layer.w13_weight, layer.w2_weight, self._store

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return run_experts(layer, self.stacks, x, topk_weights, topk_ids)
