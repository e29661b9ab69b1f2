"""Grouped-query attention with rotary embeddings."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ferrule.grouped_attention import attention, rope, rope_write_cache
from ferrule.transformers.extension import suits_kernels, vendor_wins_prefill
from ferrule.transformers.projections import Projecting, apply_linear

_MAX_HEAD_SIZE = 512
# PyTorch scores every key under a mask, so a long prompt goes in blocks of queries, each with the keys that it sees.
_BLOCK_QUERIES = 1024


@dataclass
class LayerCache:
    """One layer's cache in a recorded step, in which only the tensors' contents change."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    lengths: Tensor
    mask: Tensor | None


class FusedAttention(Projecting):
    projection_names = ("q_proj", "k_proj", "v_proj")
    config: Any
    layer_idx: int
    head_dim: int
    scaling: float
    attention_dropout: float
    is_causal: bool
    o_proj: torch.nn.Module

    @property
    def window(self) -> int | None:
        return self.__dict__.get("sliding_window")

    @property
    def softcap(self) -> float | None:
        return self.__dict__.get("attn_logit_softcapping") if self.family.caps_scores else None

    def can_fuse(self) -> bool:
        return self.head_dim <= _MAX_HEAD_SIZE and not (self.training and self.attention_dropout)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        cache = rest[0] if rest else named.get("cache", named.get("past_key_values"))
        if isinstance(cache, LayerCache):
            return apply_linear(self.o_proj, self._step(hidden_states, position_embeddings, cache).flatten(2)), None
        is_usual = self.config._attn_implementation == "sdpa" and self.softcap is None and hidden_states.dim() == 3
        knows_cache = cache is None or type(cache) in (DynamicCache, StaticCache)
        if not (is_usual and knows_cache and self.can_fuse() and suits_kernels(hidden_states)):
            return self.stock_class.forward(self, hidden_states, position_embeddings, attention_mask, *rest, **named)

        q, k, v = self._heads(hidden_states)
        q, k = rope(q, k, *position_embeddings)
        keys, values = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        causal = self.is_causal if named.get("is_causal") is None else named["is_causal"]
        return apply_linear(self.o_proj, self._attend(q, keys, values, attention_mask, causal).flatten(2)), None

    def _heads(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (part.view(*part.shape[:2], -1, self.head_dim) for part in self.project(hidden_states))
        norms: Any = self._modules
        if "q_norm" not in norms:
            return q, k, v
        if self.family.norms_heads_first:
            return (
                norms["q_norm"](q.transpose(1, 2)).transpose(1, 2),
                norms["k_norm"](k.transpose(1, 2)).transpose(1, 2),
                v,
            )
        return norms["q_norm"](q), norms["k_norm"](k), v

    def _step(self, hidden_states: Tensor, angles: tuple[Tensor, Tensor], cache: LayerCache) -> Tensor:
        q = rope_write_cache(*self._heads(hidden_states), *angles, cache.keys, cache.values, cache.slots)
        # Releases of Transformers that allow SDPA with a cap leave the cap out.
        softcap = None if self.config._attn_implementation == "sdpa" else self.softcap
        return attention(
            q,
            cache.keys,
            cache.values,
            cache.lengths,
            scale=self.scaling,
            window=self.window,
            softcap=softcap,
            mask=cache.mask,
        )

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        queries = q.shape[1]
        is_plain = mask is None or (
            mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[3] == keys.shape[2]
        )
        if is_plain and keys.dtype == q.dtype and (queries == 1 or not vendor_wins_prefill(q)):
            if mask is not None:
                return attention(q, keys, values, scale=self.scaling, causal=False, mask=mask[:, 0])
            if causal and queries > 1:  # With no mask they are the first tokens, even in a cache of fixed size.
                keys, values = keys[:, :, :queries], values[:, :, :queries]
            return attention(q, keys, values, scale=self.scaling, causal=causal)

        def stock(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
            sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
            return sdpa(self, q.transpose(1, 2), keys, values, mask, scaling=self.scaling, is_causal=causal)[0]

        if mask is None or not is_plain or queries <= _BLOCK_QUERIES or mask.shape[2] != queries or not _may_wait(q):
            return stock(q, keys, values, mask)
        blocks = [slice(*ends) for ends in pairwise([*range(0, queries, _BLOCK_QUERIES), queries])]
        results = [
            stock(q[:, block], keys[:, :, seen], values[:, :, seen], mask[:, :, block, seen])
            for block, seen in zip(blocks, _keys_seen(mask, blocks), strict=True)
        ]
        return torch.cat(results, 1)


def _may_wait(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _keys_seen(mask: Tensor, blocks: list[slice]) -> list[slice]:
    """For each block of queries, a run of keys outside which it sees none."""
    step = 64  # Matrix units like whole tiles.
    seen = torch.stack([mask[:, 0, block].any((0, 1)) for block in blocks]).byte()
    firsts, lasts = torch.stack([seen.argmax(1), mask.shape[3] - seen.flip(1).argmax(1)]).tolist()
    return [slice(first // step * step, -(-last // step) * step) for first, last in zip(firsts, lasts, strict=True)]
