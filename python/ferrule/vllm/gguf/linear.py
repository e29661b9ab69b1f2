"""Linear and embedding layers on GGUF weights."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import dequantize, quantized_embedding, quantized_matmul
from ferrule.vllm.gguf.block_tensor import BlockTensor
from ferrule.vllm.gguf.store import Store
from ferrule.vllm.gguf.weights import add_weight, blocks_of

Matrices = list[tuple[PackedWeight, int]]


def _finished(weight: Any, name: str) -> Matrices | nn.Parameter:
    """A tied weight is packed once."""
    if not isinstance(weight, BlockTensor):  # It is tied to an embedding that the model keeps from quantisation.
        return weight
    if "finished" not in vars(weight):
        parts = blocks_of(weight, name)
        if any(qtype.block_size > 1 for qtype, _ in parts):
            weight.finished = [(pack(data.to(weight.device), qtype), qtype.value) for qtype, data in parts]
        else:
            values = torch.cat([dequantize(data, qtype, weight.dtype) for qtype, data in parts])
            weight.finished = nn.Parameter(values.to(weight.device), requires_grad=False)
    return weight.finished


class GgufLinearMethod(LinearMethodBase):
    """Serves one layer. The parts of a fused one may differ in type, and neighbours of one type become one matrix."""

    float_method: Any = UnquantizedLinearMethod

    def __init__(self, name: str, store: Store) -> None:
        self.name, self._store = name, store
        self.matrices: Matrices = []

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **notes: Any,
    ) -> None:
        self.dtype, shape = params_dtype, (sum(output_partition_sizes), input_size_per_partition)
        add_weight(layer, "weight", self._store, shape, params_dtype, input_dim=1, output_dim=0, **notes)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.matrices:  # A tied layer comes twice.
            return
        finished = _finished(layer.weight, self.name)
        del layer.weight, self._store
        if isinstance(finished, list):
            self.matrices = finished
        else:
            layer.weight, layer.quant_method = finished, self.float_method()
            layer.quant_method.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        results = [quantized_matmul(x, matrix, qtype) for matrix, qtype in self.matrices]
        result = results[0] if len(results) == 1 else torch.cat(results, -1)
        return result if bias is None else result + bias


class GgufEmbeddingMethod(GgufLinearMethod):
    float_method = UnquantizedEmbeddingMethod

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        ((matrix, qtype),) = self.matrices
        return quantized_embedding(ids, matrix, qtype, self.dtype)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        layer.weight = embed_tokens.weight
        return layer
