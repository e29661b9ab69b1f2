"""vLLM's rotary embedding as Ferrule's ops, so that a replay need not return to Python for it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from ferrule.ops.attention import rope
from ferrule.runtime.backends import is_recording
from ferrule.vllm.hooks import check_signature, wrap


def _rotate(self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
    if key is None or positions.dim() != 1 or type(self).forward_native is not RotaryEmbedding.forward_native:
        return None
    # A row of the table has each cosine once and then each sine. The op wants them once for each half.
    rows = torch.nn.functional.embedding(positions, self.cos_sin_cache).view(1, len(positions), 2, 1, -1)
    cos, sin = query.new_empty((*rows.shape[:3], 2, rows.shape[4])).copy_(rows).flatten(3).unbind(2)
    q, k = (each.view(1, len(positions), -1, self.head_size) for each in (query, key))
    # vLLM's kernel works in place and its formula does not. Models may count on either.
    out = (q, k) if self._forward_method == self.forward_cpu else None
    q, k = rope(q, k, cos, sin, pairs="halves" if self.is_neox_style else "adjacent", out=out)
    return q.view(query.shape), k.view(key.shape)


def _forward(original: Any, *arguments: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling() and is_recording() and (result := _rotate(*arguments, **named)) is not None:
        return result
    return original(*arguments, **named)


def install() -> None:
    """vLLM's registry goes by class names, and would miss the many subclasses that only change the table."""
    check_signature(RotaryEmbedding.forward_native, _rotate)
    wrap(RotaryEmbedding, "forward", _forward)
