"""Linear and embedding layers on GGUF weights. A matrix arrives as `qweight_type` and then as `qweight`."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import quantized_embedding, quantized_matmul
from ferrule.runtime.quant_type import QuantType
from ferrule.vllm.gguf.cuts import own_columns, own_rows

Shard = int | str | tuple[int, ...] | None


def add_inlet(layer: nn.Module, name: str, loader: Callable[..., Any]) -> None:
    """An empty parameter, since vLLM finds a tensor's loader by a parameter's name."""
    inlet: Any = nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
    inlet.weight_loader = loader
    layer.register_parameter(name, inlet)


def checked_type(number: Tensor, name: str) -> QuantType:
    qtype = QuantType(int(number))
    if not qtype.can_dequantize:
        raise ValueError(f"{name} has the type {qtype.name}, for which Ferrule has no kernels")
    return qtype


class GgufLinearMethod(LinearMethodBase):
    """Serves one layer. The parts of a fused one may differ in type, and neighbours of one type become one matrix."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.matrices: list[tuple[PackedWeight, int]] = []
        self._types: dict[Shard, QuantType] = {}
        self._parts: dict[int, tuple[QuantType, Tensor]] = {}

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **others: Any,
    ) -> None:
        self._width, self._rows, self.dtype = input_size_per_partition, output_partition_sizes, params_dtype
        self._column_ranks = input_size // input_size_per_partition

        def load_type(inlet: Tensor, number: Tensor, shard: Shard = None) -> None:
            self._types[shard] = checked_type(number, self.name)

        def load(inlet: Tensor, data: Tensor, shard: Shard = None) -> None:
            qtype = self._types[shard]
            for index, part in self._split(layer, data, shard).items():
                share = self._share(layer, index, part, qtype)
                self._parts[index] = qtype, share.to(inlet.device, copy=True, memory_format=torch.contiguous_format)

        add_inlet(layer, "qweight_type", load_type)
        add_inlet(layer, "qweight", load)

    def _split(self, layer: Any, data: Tensor, shard: Shard) -> dict[int, Tensor]:
        if isinstance(shard, tuple):
            return dict(zip(shard, data.split([layer.output_sizes[index] for index in shard]), strict=True))
        if shard is not None:
            return {"qkv".index(shard) if isinstance(shard, str) else shard: data}
        if hasattr(layer, "total_num_kv_heads"):
            heads = layer.total_num_kv_heads
            sizes = [layer.total_num_heads * layer.head_size, heads * layer.head_size, heads * layer.v_head_size]
        else:
            sizes = layer.output_sizes if len(self._rows) > 1 else [len(data)]
        return dict(enumerate(data.split(sizes)))

    def _share(self, layer: Any, index: int, data: Tensor, qtype: QuantType) -> Tensor:
        rows = own_rows(data, self._rows[index], layer.tp_rank, layer.tp_size, self.name)
        return own_columns(rows, qtype, self._width, layer.tp_rank % self._column_ranks, self._column_ranks, self.name)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.matrices:  # A tied layer comes twice.
            return
        if len(self._parts) != len(self._rows):
            raise ValueError(f"the GGUF file has {len(self._parts)} of the {len(self._rows)} matrices of {self.name}")
        parts = [self._parts.pop(index) for index in range(len(self._rows))]
        for qtype, alike in groupby(parts, lambda part: part[0]):
            self.matrices.append((pack(torch.cat([data for _, data in alike]), qtype), qtype.value))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        results = [quantized_matmul(x, matrix, qtype) for matrix, qtype in self.matrices]
        result = results[0] if len(results) == 1 else torch.cat(results, -1)
        return result if bias is None else result + bias


class GgufEmbeddingMethod(GgufLinearMethod):
    def _share(self, layer: Any, index: int, data: Tensor, qtype: QuantType) -> Tensor:
        if len(data) != layer.org_vocab_size:
            raise ValueError(f"{self.name} has {len(data)} rows in the GGUF file, not {layer.org_vocab_size}")
        rows = data[layer.shard_indices.org_vocab_start_index : layer.shard_indices.org_vocab_end_index]
        # A block of zero bytes has a scale of 0, or codes of 0.
        padded = nn.functional.pad(rows, (0, 0, 0, self._rows[0] - len(rows)))
        return own_columns(padded, qtype, self._width, 0, 1, self.name)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return quantized_embedding(ids, *self.matrices[0], self.dtype)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        # Some models drop the result. The embedding may be a float one.
        layer.quant_method, layer.weight = embed_tokens.quant_method, getattr(embed_tokens, "weight", None)
        return embed_tokens
