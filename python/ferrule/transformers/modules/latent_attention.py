"""Multi-head latent attention. Few queries attend to the cache as it is, and many to its expansion."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer

from ferrule.ops.attention import rope
from ferrule.ops.mla import mla_decode, mla_prefill, mla_write_cache
from ferrule.ops.quant import dequantize, quantized_moe
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.extension import is_watched, suits_kernels
from ferrule.transformers.masks import is_plain, learn, may_wait
from ferrule.transformers.modules.latent_keys import SeenKeys, keys_of_mask
from ferrule.transformers.modules.projections import apply_linear
from ferrule.transformers.modules.quantized import QuantizedLinear
from ferrule.transformers.replayable import Counters, ReplayableAttention

_MAX_WIDTH = 1280
# Absorbed, a query costs over three times as much for each key. Up to here, expanding the keys costs more.
_FEW_QUERIES = 64


@dataclass
class LatentStep:
    """One layer's cache in a recorded step, and its weights as the per-head products take them."""

    rows: Tensor
    slots: Tensor
    seen: SeenKeys
    head_ids: Tensor
    to_latent: Tensor
    to_values: Tensor


class LatentAttention(ReplayableAttention):
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    q_lora_rank: int | None
    q_a_layernorm: nn.Module
    q_b_proj: nn.Module
    kv_a_layernorm: nn.Module
    kv_b_proj: nn.Module

    @property
    def projection_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return "q_proj" if self.q_lora_rank is None else "q_a_proj", "kv_a_proj_with_mqa"

    def can_fuse(self) -> bool:
        widths = (
            self.kv_lora_rank + self.qk_rope_head_dim,
            self.qk_nope_head_dim + self.qk_rope_head_dim,
            self.v_head_dim,
        )
        return max(widths) <= _MAX_WIDTH and self.qk_rope_head_dim > 0 and super().can_fuse()

    def angles_of(self, embeddings: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(embeddings, Tensor):
            return embeddings
        cos, sin = torch.view_as_real(embeddings).movedim(-1, 0).repeat(1, 1, 1, 2)
        return cos, sin

    def forward(self, hidden_states: Tensor, *positional: Any, **named: Any) -> Any:
        given = dict(zip(self.family.attention_arguments, positional, strict=False)) | named
        cache, mask = given.get("cache", given.get("past_key_values")), given.get("attention_mask")
        if isinstance(cache, LatentStep):
            return apply_linear(self.o_proj, self._step(hidden_states, given["position_embeddings"], cache)), None
        causal = self.is_causal if given.get("is_causal") is None else given["is_causal"]
        is_usual = self.config._attn_implementation == "sdpa" and causal and hidden_states.dim() == 3
        knows_cache = cache is None or type(cache) in (DynamicCache, StaticCache)
        fuses = is_usual and knows_cache and self.can_fuse() and suits_kernels(hidden_states)
        seen = _seen_under(mask, hidden_states, given["position_embeddings"]) if fuses and mask is not None else None
        if not fuses or (mask is not None and seen is None) or hidden_states.numel() == 0:
            return self.stock_class.forward(self, hidden_states, *positional, **named)

        q, latent, k_rope = self._heads(hidden_states)
        q_nope, q_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        q_rope, k_rope = rope(q_rope, k_rope, *self.angles_of(given["position_embeddings"]), pairs=self._pairs)
        rows = _appended(cache, self.layer_idx, latent, k_rope[:, :, 0]).to(q.dtype)
        sequences, queries = q.shape[:2]
        if seen is None:
            if queries > 1:  # With no mask they are the first tokens, even in a cache of fixed size.
                rows = rows[:, :queries]
            seen = SeenKeys.of_all(torch.full([sequences], rows.shape[1], device=q.device))
        is_few = queries == 1 or queries <= min(_FEW_QUERIES, rows.shape[1] - 1)
        matrices = self._matrices(q.dtype) if is_few else None
        if matrices is None:
            result = self._attend_expanded(torch.cat([q_nope, q_rope], -1), rows, seen)
        else:
            absorbed = torch.cat([torch.einsum("bshn,hnl->bshl", q_nope, matrices[0]), q_rope], -1)
            result = torch.einsum("bshl,hvl->bshv", self._attend_absorbed(absorbed, rows, seen), matrices[1])
        return apply_linear(self.o_proj, result.flatten(2)), None

    @property
    def _pairs(self) -> str:
        if self.family.turns_adjacent_pairs:
            return "adjacent"
        return "adjacent_to_halves" if self.config.rope_interleave else "halves"

    def _heads(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, joined = self.project(hidden_states)
        if self.q_lora_rank is not None:
            q = apply_linear(self.q_b_proj, self.q_a_layernorm(q))
        latent, k_rope = joined.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        return q.unflatten(-1, (self.num_heads, -1)), self.kv_a_layernorm(latent), k_rope[:, :, None]

    def _matrices(self, dtype: torch.dtype) -> tuple[Tensor, ...] | None:
        """Each head's rows for its key and for its value. None if the layer may do more than multiply by them."""
        layer: Any = self.kv_b_proj
        if type(layer) not in (nn.Linear, QuantizedLinear) or is_watched(layer) or layer.bias is not None:
            return None
        if type(layer) is nn.Linear and type(layer.weight) is not nn.Parameter:
            return None
        weight = layer.weight.to(dtype) if type(layer) is nn.Linear else dequantize(layer.weight, layer.type_id, dtype)
        return weight.unflatten(0, (self.num_heads, -1)).split([self.qk_nope_head_dim, self.v_head_dim], 1)

    def _attend_absorbed(self, q: Tensor, rows: Tensor, seen: SeenKeys) -> Tensor:
        return mla_decode(
            q, seen.pages(rows), seen.table, seen.lengths, self.scaling, latent_dim=self.kv_lora_rank, plan=seen.plan()
        )[0]

    def _attend_expanded(self, q: Tensor, rows: Tensor, seen: SeenKeys) -> Tensor:
        sequences, queries = q.shape[:2]
        latent, k_rope = seen.packed(rows).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        expanded = apply_linear(self.kv_b_proj, latent).unflatten(-1, (self.num_heads, -1))
        k_nope, v = expanded.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        k = torch.cat([k_nope, k_rope[:, None].expand(-1, self.num_heads, -1)], -1)
        q_starts = torch.arange(sequences + 1, device=q.device) * queries
        k_starts = nn.functional.pad(seen.lengths.cumsum(0), (1, 0))
        return mla_prefill(q.flatten(0, 1), k, v, q_starts, k_starts, self.scaling)[0].unflatten(0, (sequences, -1))

    def new_cache(self, like: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
        rows = like.new_empty(len(like), 1, capacity, self.kv_lora_rank + self.qk_rope_head_dim)
        return rows[..., : self.kv_lora_rank], rows[..., self.kv_lora_rank :]

    def places(self, counters: Counters, mask: Tensor | None, filled: int, capacity: int) -> Any:
        slots = counters.new(filled, capacity)
        if mask is None or mask.all():
            seen = SeenKeys.of_all(counters.new(filled + 1))
        else:
            seen = SeenKeys.of_mask(mask[:, 0], counters.new(mask[:, 0, : filled + 1].sum(-1)))
        return slots, seen, torch.arange(self.num_heads, device=slots.device).repeat(len(slots), 1)

    def step_cache(self, keys: Tensor, values: Tensor, places: Any) -> LatentStep:
        matrices = self._matrices(keys.dtype)
        if matrices is None:
            raise RuntimeError("kv_b_proj is no plain linear layer")
        rows = keys.as_strided((*keys.shape[:3], keys.shape[3] + values.shape[3]), keys.stride())[:, 0]
        slots, seen, head_ids = places
        return LatentStep(rows, slots, seen, head_ids, matrices[0].mT.contiguous(), matrices[1])

    def _step(self, hidden_states: Tensor, angles: tuple[Tensor, Tensor], step: LatentStep) -> Tensor:
        q, latent, k_rope = self._heads(hidden_states)
        q_nope, q_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        absorbed, turned = q.new_empty(*q.shape[:3], step.rows.shape[-1]), k_rope.new_empty(k_rope.shape)
        qtype = FLOAT_TYPES[q.dtype]
        quantized_moe(q_nope[:, 0], step.to_latent, qtype, step.head_ids, out=absorbed[:, 0, :, : self.kv_lora_rank])
        rope(q_rope, k_rope, *angles, pairs=self._pairs, out=(absorbed[..., self.kv_lora_rank :], turned))
        mla_write_cache(latent[:, 0], turned[:, 0, 0], step.rows, step.slots)
        result = self._attend_absorbed(absorbed, step.rows, step.seen)
        return quantized_moe(result[:, 0], step.to_values, qtype, step.head_ids).flatten(1)[:, None]


def _seen_under(mask: Any, hidden_states: Tensor, embeddings: Any) -> SeenKeys | None:
    sequences, queries = hidden_states.shape[:2]
    if not is_plain(mask) or mask.shape[2] != queries or not (queries == 1 or may_wait(mask)):
        return None
    return learn(keys_of_mask, mask, sequences, embeddings if isinstance(embeddings, Tensor) else embeddings[0])


def _appended(cache: Any, index: int, latent: Tensor, k_rope: Tensor) -> Tensor:
    """All rows, `[sequences, tokens, width]`. The cache holds their two halves as its keys and values."""
    layer: Any = cache.layers[index] if cache is not None and index < len(cache.layers) else None
    grows = type(layer) is DynamicLayer and cache.get_seq_length(index) > 0 and not cache.offloading
    if not grows or torch.compiler.is_compiling() or layer.keys.dtype != latent.dtype:
        halves = latent[:, None], k_rope[:, None]
        return torch.cat(halves if cache is None else cache.update(*halves, index), -1)[:, 0]
    # One copy of the history, where the cache's own update and a join would make two.
    held, width = layer.keys.shape[2], latent.shape[-1]
    rows = latent.new_empty(len(latent), 1, held + latent.shape[1], width + k_rope.shape[-1])
    rows[:, :, :held, :width], rows[:, :, :held, width:] = layer.keys, layer.values
    rows[:, 0, held:, :width], rows[:, 0, held:, width:] = latent, k_rope
    layer.keys, layer.values = rows[..., :width], rows[..., width:]
    return rows[:, 0]
