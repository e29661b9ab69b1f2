"""Keeps vLLM's rotary kernel for the CPU from the inputs that it gets wrong.

The kernel takes the last axis but one for the tokens. Latent attention gives it an axis of heads there.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from ferrule.vllm.hooks import wrap


def _forward_cpu(original: Any, layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    given = [each for each in (query, key) if each is not None]
    rows = [each.flatten(-2).clone() if each.dim() > positions.dim() + 1 else each for each in given]
    original(layer, positions, *rows)
    for each, rotated in zip(given, rows, strict=True):
        if rotated is not each:  # Models count on the kernel's working in place.
            each.copy_(rotated.view(each.shape))
    return query, key


def install() -> None:
    wrap(RotaryEmbedding, "forward_cpu", _forward_cpu)
