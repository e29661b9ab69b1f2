"""DeepSeek's lightning indexer, which chooses the keys of sparse attention."""

from typing import Any

import torch
from torch import Tensor

from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback
from ferrule.ops._inference import call, write
from ferrule.ops._paged import rows_of
from ferrule.runtime.library import ops

MAX_HEADS, MAX_HEAD_SIZE = 128, 256

_indexer = ops.mla_indexer.default
_indexer_into = ops.mla_indexer_into.default
_BAD_SLOT = 2**31 - 1


def mla_indexer(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    top_k: int,
    *,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The int32 slots `[B, S, top_k]` of the best keys that each query sees, in the sequence's order, and then -1.

    For `q [B, S, H, D]` and `weights [B, S, H]`, a row of `cache [pages, page_size, D]` scores the sum over the heads
    of `weight * relu(q . row)`. Query i sees the keys up to `length - S + i`.
    """
    arguments = q, weights, cache, block_table, seq_lens, cache_scale
    if out is None:
        return call(_indexer, *arguments, top_k)
    if isinstance(out, Tensor) and out.shape[-1:] != (top_k,):
        raise ValueError(f"mla_indexer: out must have rows of top_k = {top_k}, got {list(out.shape)}")
    return write(_indexer_into, out, *arguments)


@fake("mla_indexer")
def _mla_indexer_fake(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty([*q.shape[:2], others[-1]], dtype=torch.int32)


@fallback("mla_indexer")
def _mla_indexer_fallback(
    out: Tensor, q: Tensor, weights: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: Tensor | None
) -> None:
    slots, queries, size = torch.full_like(out, -1), q.shape[1], max(cache.shape[1], 1)
    for i, length in enumerate(lengths.tolist() if out.numel() else ()):
        if (keys := rows_of(cache, table[i], length, scale)) is None:
            slots[i] = _BAD_SLOT
            continue
        for token in range(queries):
            seen = keys[: max(length - queries + 1 + token, 0)]
            scores = weights[i, token].float() @ (q[i, token].float() @ seen.T).relu()
            best = scores.argsort(descending=True, stable=True)[: out.shape[2]].sort().values
            slots[i, token, : len(best)] = table[i, best // size] * size + best % size
    out.copy_(slots)
