"""A layer's weight from its creation to its packing."""

from typing import Any

import torch
from torch import nn

from ferrule.runtime.quant_type import QuantType
from ferrule.vllm.gguf.block_tensor import BlockTensor
from ferrule.vllm.gguf.store import CutBlockError, Store


def add_weight(layer: Any, name: str, store: Store, shape: tuple[int, ...], dtype: torch.dtype, **notes: Any) -> None:
    """`notes` are the attributes by which vLLM loads it."""
    weight = nn.Parameter(BlockTensor.empty(store, shape, dtype), requires_grad=False)
    vars(weight).update(notes)
    layer.register_parameter(name, weight)


def blocks_of(weight: Any, name: str) -> list[tuple[QuantType, torch.Tensor]]:
    if not weight.is_loaded():
        raise ValueError(f"the GGUF file does not fill the matrices of {name}")
    try:
        return list(weight.blocks())
    except CutBlockError as error:
        raise ValueError(
            f"{name} cannot be cut between the ranks: {error}. "
            "Use a smaller tensor-parallel size, or pipeline parallelism."
        ) from None
