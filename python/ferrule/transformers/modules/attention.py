"""Grouped-query attention with rotary embeddings."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ferrule.ops.attention import attention, rope, rope_write_cache
from ferrule.ops.elementwise import sigmoid_glu
from ferrule.transformers.band import band_of
from ferrule.transformers.extension import suits_kernels, vendor_wins_prefill
from ferrule.transformers.masks import is_plain
from ferrule.transformers.modules.projections import apply_linear
from ferrule.transformers.replayable import Counters, ReplayableAttention

_MAX_HEAD_SIZE = 512
# From here on, it pays to write a prompt's keys and values as the cache wants them, and spare its copy.
_MANY_TOKENS = 1024

_Heads = tuple[Tensor, Tensor, Tensor]


@dataclass
class LayerCache:
    """One layer's cache in a recorded step, in which only the tensors' contents change."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    lengths: Tensor
    mask: Tensor | None


class FusedAttention(ReplayableAttention):
    projection_names = ("q_proj", "k_proj", "v_proj")
    head_dim: int

    @property
    def softcap(self) -> float | None:
        return self.__dict__.get("attn_logit_softcapping") if self.family.caps_scores else None

    def can_fuse(self) -> bool:
        return self.head_dim <= _MAX_HEAD_SIZE and super().can_fuse()

    def new_cache(self, like: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
        shape = (*like.shape[:2], capacity, like.shape[3])
        return like.new_empty(shape), like.new_empty(shape)

    def places(self, counters: Counters, mask: Tensor | None, filled: int, capacity: int) -> Any:
        return counters.new(filled)[:, None], counters.new(filled + 1), mask

    def step_cache(self, keys: Tensor, values: Tensor, places: Any) -> LayerCache:
        return LayerCache(keys, values, *places)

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
            heads, gate = self._heads(hidden_states)
            return self._output(self._step(heads, position_embeddings, cache), gate), None
        is_usual = self.config._attn_implementation == "sdpa" and self.softcap is None and hidden_states.dim() == 3
        knows_cache = cache is None or type(cache) in (DynamicCache, StaticCache)
        if not (is_usual and knows_cache and self.can_fuse() and suits_kernels(hidden_states)):
            return self.stock_class.forward(self, hidden_states, position_embeddings, attention_mask, *rest, **named)

        heads, gate = self._heads(hidden_states)
        q, keys, values = _turned(*heads, position_embeddings)
        if cache is not None:
            keys, values = _appended(cache, self.layer_idx, keys, values)
        causal = self.is_causal if named.get("is_causal") is None else named["is_causal"]
        result = self._attend(q, keys, values, attention_mask, causal, position_embeddings[0])
        return self._output(result, gate), None

    def _heads(self, hidden_states: Tensor) -> tuple[_Heads, Tensor | None]:
        """And the result's gate, of which each head follows its query."""
        q, k, v = (part.view(*part.shape[:2], -1, self.head_dim) for part in self.project(hidden_states))
        if self.family.is_hybrid:
            return self._normed(q[:, :, ::2], k, v), q[:, :, 1::2]
        return self._normed(q, k, v), None

    def _output(self, result: Tensor, gate: Tensor | None) -> Tensor:
        return apply_linear(self.o_proj, (result if gate is None else sigmoid_glu(gate, result)).flatten(2))

    def _normed(self, q: Tensor, k: Tensor, v: Tensor) -> _Heads:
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

    def _step(self, heads: _Heads, angles: tuple[Tensor, Tensor], cache: LayerCache) -> Tensor:
        q = rope_write_cache(*heads, *angles, cache.keys, cache.values, cache.slots)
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

    def _attend(
        self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, pass_token: Tensor
    ) -> Tensor:
        queries = q.shape[1]
        fits = mask is None or (is_plain(mask) and mask.shape[3] == keys.shape[2])
        if fits and keys.dtype == q.dtype and (queries == 1 or not vendor_wins_prefill(q)):
            if mask is not None:
                return attention(q, keys, values, scale=self.scaling, causal=False, mask=mask[:, 0])
            if causal and queries > 1:  # With no mask they are the first tokens, even in a cache of fixed size.
                keys, values = keys[:, :, :queries], values[:, :, :queries]
            return attention(q, keys, values, scale=self.scaling, causal=causal)

        def stock(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
            sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
            return sdpa(self, q.transpose(1, 2), keys, values, mask, scaling=self.scaling, is_causal=causal)[0]

        band = band_of(mask, q, pass_token) if mask is not None and fits and self.window else None
        return stock(q, keys, values, mask) if band is None else band.attend(stock, q, keys, values)


def _turned(q: Tensor, k: Tensor, v: Tensor, angles: tuple[Tensor, Tensor]) -> _Heads:
    """The queries, and the keys and values with their heads first."""
    sequences, tokens, heads, size = k.shape
    if tokens < _MANY_TOKENS or torch.is_grad_enabled():
        q, k = rope(q, k, *angles)
        return q, k.transpose(1, 2), v.transpose(1, 2)
    keys, values = (k.new_empty(sequences, heads, tokens, size) for _ in range(2))
    slots = torch.arange(tokens, device=k.device).expand(sequences, tokens)
    return rope_write_cache(q, k, v, *angles, keys, values, slots), keys, values


def _appended(cache: Any, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    layer = cache.layers[index] if index < len(cache.layers) else None
    is_empty = type(layer) is DynamicLayer and not cache.get_seq_length(index) and not cache.offloading
    if not is_empty or keys.shape[2] < _MANY_TOKENS or torch.is_grad_enabled():
        return cache.update(keys, values, index)
    cache.update(keys[:, :, :1], values[:, :, :1], index)
    cache.layers[index].keys, cache.layers[index].values = keys, values
    return keys, values
