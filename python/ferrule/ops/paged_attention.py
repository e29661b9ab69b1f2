"""Grouped-query attention over paged caches, each `[pages, page_size, key heads, D]`."""

import torch
from torch import Tensor

from ferrule.ops._fakes import derive_fakes
from ferrule.ops._fallback import fallback
from ferrule.ops._inference import call, write
from ferrule.ops._paged import rows_of, write_outside_graph, write_slots
from ferrule.ops.attention import attention_formula
from ferrule.runtime.library import ops

_write_cache = ops.paged_write_cache.default
_attention = ops.paged_attention.default
_attention_into = ops.paged_attention_into.default


def paged_write_cache(
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """Writes `k` and `v [T, key heads, D]` at `slots [T]`. A negative slot is skipped."""
    write_outside_graph(_write_cache, key_cache, value_cache, k, v, slots, key_scale, value_scale)


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Causal `attention` of `q [B, S, heads, D]` over the pages `block_table [B, columns]`.

    `seq_lens [B]` counts the queries: query i sees the keys up to `length - S + i`. FP8 caches come with their scales.
    """
    arguments = q, key_cache, value_cache, block_table, seq_lens, scale, window, softcap, sinks, key_scale, value_scale
    return call(_attention, *arguments) if out is None else write(_attention_into, out, *arguments)


derive_fakes("paged_write_cache", "paged_attention")


@fallback("paged_write_cache")
def _paged_write_cache_fallback(
    keys: Tensor,
    values: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> None:
    write_slots(keys, k, slots, key_scale)
    write_slots(values, v, slots, value_scale)


@fallback("paged_attention")
def _paged_attention_fallback(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> None:
    results = torch.full_like(out, torch.nan)
    for i, length in enumerate(lengths.tolist() if out.numel() else ()):
        first = 0 if window is None else max(length - q.shape[1] + 1 - window, 0)
        k, v = rows_of(keys, table[i], length, key_scale, first), rows_of(values, table[i], length, value_scale, first)
        if k is not None and v is not None:
            heads = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
            attention_formula(results[i, None], q[i, None], *heads, None, None, scale, True, window, softcap, sinks)
    out.copy_(results)
