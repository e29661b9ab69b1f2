"""The attention function of Transformers' continuous batching, whose one row of tokens is many sequences."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ferrule.ops.paged_attention import paged_attention, paged_write_cache
from ferrule.transformers.attention.attend import Result, attend_as_eager, attend_as_sdpa
from ferrule.transformers.attention.masks import create_eager_mask, create_sdpa_mask

# Transformers gives lengths in place of a mask to an implementation with "flash" in its name.
PAGED_AS_SDPA, PAGED_AS_EAGER = "ferrule_flash_paged", "ferrule_flash_paged_eager"


def _step(q: Tensor, k: Tensor, v: Tensor, named: dict[str, Any], **options: Any) -> Tensor:
    """Each sequence has one new token, which is not in the cache yet. Padding has no tokens."""
    caches, table, lengths = (named["k_cache"], named["v_cache"]), named["block_table"], named["cu_seq_lens_k"].diff()
    size, last = caches[0].shape[1], (lengths.long() - 1).clamp(min=0)
    slots = table.gather(1, last[:, None] // size)[:, 0].long() * size + last % size
    paged_write_cache(k, v, *caches, slots.masked_fill(lengths == 0, -1))
    return paged_attention(q[:, None], *caches, table, lengths, **options)


def _mask(queries: int, keys: int, q_starts: Tensor, k_starts: Tensor, window: int | None) -> Tensor:
    """Padding sees the first key, so that no softmax is empty."""
    tokens, slots = (torch.arange(count, device=q_starts.device, dtype=q_starts.dtype) for count in (queries, keys))
    later = torch.searchsorted(q_starts, tokens, right=True)
    is_padding = later == len(q_starts)
    later = later.clamp(max=len(q_starts) - 1)
    ends = (k_starts[later] - q_starts[later] + tokens + 1).masked_fill(is_padding, 1)
    begins = k_starts[later - 1].masked_fill(is_padding, 0)
    begins = begins if window is None else begins.maximum(ends - window)
    return ((slots >= begins[:, None]) & (slots < ends[:, None]))[None, None]


def _attend(
    as_eager: bool, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, named: dict[str, Any]
) -> Result:
    window = named.get("sliding_window")
    if named.get("block_table") is not None:
        options = {"softcap": named.get("softcap"), "sinks": named.get("s_aux")} if as_eager else {}
        q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
        return _step(q, k, v, named, scale=named.get("scaling"), window=window, **options).transpose(0, 1), None
    mask = _mask(query.shape[2], key.shape[2], named["cu_seq_lens_q"], named["cu_seq_lens_k"], window)
    if not as_eager:
        return attend_as_sdpa(module, query, key, value, mask, **named)
    addend = query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)
    return attend_as_eager(module, query, key, value, addend, **named)


def _function(as_eager: bool) -> Any:
    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
    ) -> Result:
        if attention_mask is not None or named.get("cu_seq_lens_q") is None:  # An ordinary call, beside the batching.
            return (attend_as_eager if as_eager else attend_as_sdpa)(module, query, key, value, attention_mask, **named)
        return _attend(as_eager, module, query, key, value, named)

    return attend


AttentionInterface.register(PAGED_AS_SDPA, _function(as_eager=False))
AttentionInterface.register(PAGED_AS_EAGER, _function(as_eager=True))
AttentionMaskInterface.register(PAGED_AS_SDPA, create_sdpa_mask)
AttentionMaskInterface.register(PAGED_AS_EAGER, create_eager_mask)
