"""Routed experts on GGUF weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ferrule.ops.elementwise import geglu, swiglu
from ferrule.ops.moe import moe_combine
from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import quantized_moe
from ferrule.runtime.quant_type import QuantType
from ferrule.vllm.gguf.cuts import own_columns, own_rows
from ferrule.vllm.gguf.linear import add_inlet, checked_type

_GLUS = {"silu": swiglu, "gelu_tanh": geglu}
_GATE, _UP, _DOWN = "w1", "w3", "w2"


class GgufExpertsMethod(FusedMoEMethodBase):
    """Serves one layer. Each of its three projections may have a type of its own."""

    def __init__(self, name: str, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.name = name
        self._types: dict[str, QuantType] = {}
        self._loaded: dict[str, dict[int, Tensor]] = {_GATE: {}, _UP: {}, _DOWN: {}}
        self._matrices: dict[str, tuple[PackedWeight, int]] = {}

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **others: Any,
    ) -> None:
        self._experts, self._hidden_size, self._inner_size = num_experts, hidden_size, intermediate_size_per_partition
        for name in ("w13", "w2"):
            add_inlet(layer, f"{name}_qweight_type", self._load_type)
            add_inlet(layer, f"{name}_qweight", partial(self._load, layer))

    def _load_type(self, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, **others: Any) -> bool:
        self._types[shard_id] = checked_type(loaded_weight, self.name)
        return True

    def _load(
        self,
        layer: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        **others: Any,
    ) -> bool:
        expert = layer._map_global_expert_id_to_local_expert_id(expert_id)
        if expert < 0:
            return False
        parallel, qtype = self.moe.moe_parallel_config, self._types[shard_id]
        cut = parallel.tp_rank, parallel.tp_size, self.name
        if shard_id == _DOWN:
            share = own_columns(loaded_weight, qtype, self._inner_size, *cut)
        else:
            rows = own_rows(loaded_weight, self._inner_size, *cut)
            share = own_columns(rows, qtype, self._hidden_size, 0, 1, self.name)
        self._loaded[shard_id][expert] = share.to(param.device, copy=True, memory_format=torch.contiguous_format)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.activation.value not in _GLUS or layer.apply_router_weight_on_input:
            raise ValueError(f"{self.name} must have one of {list(_GLUS)}, and the router's weights on its results")
        if any(each is not None for each in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)):
            raise ValueError(f"{self.name} must have a plain activation, with no limit, alpha or beta")
        self._glu = _GLUS[layer.activation.value]
        for shard, experts in self._loaded.items():
            if len(experts) != self._experts:
                raise ValueError(f"the GGUF file has {len(experts)} of the {self._experts} experts of {self.name}")
            stacked = torch.stack([experts.pop(expert) for expert in range(self._experts)])
            self._matrices[shard] = pack(stacked, self._types[shard]), self._types[shard].value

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
        # Another rank's expert becomes -1, which gives zeros. A padded token may have that id already.
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        gate, up = (quantized_moe(x, *self._matrices[shard], ids) for shard in (_GATE, _UP))
        return moe_combine(quantized_moe(self._glu(gate, up), *self._matrices[_DOWN], ids), topk_weights)
