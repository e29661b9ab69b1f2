"""PyTorch's attention under a causal mask, a block of queries at a time, so that no mask is square."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferrule.transformers.attention.masks import Causal

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From q, keys and values with their heads first, and a mask, to `[sequences, queries, heads, size]`."""

_WINDOW_BLOCK_QUERIES = 256
_CHUNK_QUERIES = 1024
_TILE_KEYS = 64  # Matrix units like whole tiles.


def _in_window_blocks(attention: Attention, q: Tensor, k: Tensor, v: Tensor, causal: Causal, span: int) -> Tensor:
    """One call, on a batch of blocks that each have the `span` keys that their windows reach."""
    sequences, block = len(q), _WINDOW_BLOCK_QUERIES
    if span not in causal.derived:
        queries = torch.arange(causal.queries + -causal.queries % block, device=q.device).view(-1, block)
        ends = (queries[:, -1:] + 1 + causal.keys - causal.queries).clamp(span, causal.keys)
        keys = ends - span + torch.arange(span, device=q.device)
        mask = causal.part(queries.clamp(max=causal.queries - 1), keys)
        causal.derived[span] = keys, mask.expand(sequences, -1, -1, -1).flatten(0, 1)[:, None]
    keys, mask = causal.derived[span]
    k, v = (
        each.index_select(2, keys.flatten()).unflatten(2, keys.shape).transpose(1, 2).flatten(0, 1) for each in (k, v)
    )
    q = q.transpose(1, 2)
    if causal.queries % block:
        q = pad(q, (0, 0, 0, 0, 0, -causal.queries % block))
    result = attention(q.reshape(-1, block, *q.shape[2:]).transpose(1, 2), k, v, mask)
    return result.reshape(sequences, -1, *result.shape[2:])[:, : causal.queries]


def _chunk(attention: Attention, q: Tensor, k: Tensor, v: Tensor, causal: Causal, start: int) -> Tensor:
    stop, past = min(start + _CHUNK_QUERIES, causal.queries), causal.keys - causal.queries
    seen = slice(max(0, past + start + 1 - (causal.window or causal.keys)), past + stop)
    mask = causal.derived.get(start)
    if mask is None:
        queries, keys = torch.arange(start, stop, device=q.device), torch.arange(seen.start, seen.stop, device=q.device)
        mask = causal.part(queries, keys)[:, None].expand(len(q), -1, -1, -1)
        if start == 0:  # All of them together would be square.
            causal.derived[start] = mask
    return attention(q[:, :, start:stop], k[:, :, seen], v[:, :, seen], mask)


def attend_in_blocks(attention: Attention, q: Tensor, k: Tensor, v: Tensor, causal: Causal, batched: bool) -> Tensor:
    """`batched` allows a call with more sequences than the model has."""
    if batched and causal.window is not None and causal.queries >= _CHUNK_QUERIES:
        span = causal.window + _WINDOW_BLOCK_QUERIES - 1
        span += -span % _TILE_KEYS
        if 2 * span <= causal.keys:
            return _in_window_blocks(attention, q, k, v, causal, span)
    chunks = [_chunk(attention, q, k, v, causal, start) for start in range(0, causal.queries, _CHUNK_QUERIES)]
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)
