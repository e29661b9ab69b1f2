from itertools import pairwise

import torch
from torch import Tensor

from ferrule.native.fallback import fallback, refuse_on_cpu
from ferrule.native.fp8 import encode

_RESULTS = "Tensor(a!) out, Tensor(b!) lse"
_PAGED = "Tensor cache, Tensor table, Tensor lengths"
_QUERIES_AT_ONCE = 256  # So that memory grows with the keys alone.


def _values(elements: Tensor, scale: Tensor | None) -> Tensor:
    return elements.float() if scale is None else elements.float() * scale.reshape(())


def _rows_of(cache: Tensor, pages: Tensor, length: int, scale: Tensor | None) -> Tensor | None:
    """None if an index is past its table."""
    capacity = len(pages) * cache.shape[1] if len(cache) else 0
    if not 0 <= length <= capacity:
        refuse_on_cpu(cache, f"seq_lens must be in [0, {capacity}], which block_table and cache hold, got {length}")
        return None
    pages = pages[: -(-length // max(cache.shape[1], 1))].long()
    if len(outside := pages[(pages < 0) | (pages >= len(cache))]):
        refuse_on_cpu(cache, f"block_table must be in [0, {len(cache)}), got {outside[0].item()}")
        return None
    return _values(cache[pages].flatten(0, 1)[:length], scale)


def _attend(out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> None:
    """One sequence, with its tokens first. Keys may have one head for all."""
    for first in range(0, len(q), _QUERIES_AT_ONCE):
        block = slice(first, first + _QUERIES_AT_ONCE)
        scores = torch.einsum("qhd,khd->qhk", q[block].float(), k.float()) * scale
        later = len(q) - 1 - torch.arange(first, first + len(scores), device=q.device)
        hidden = torch.arange(len(k), device=q.device) >= len(k) - causal * later[:, None, None]
        scores.masked_fill_(hidden, -torch.inf)
        lse[block] = scores.logsumexp(-1)
        out[block] = torch.einsum("qhk,khd->qhd", scores.softmax(-1).masked_fill_(hidden, 0), v.float())


@fallback("mla_write_cache", "Tensor(a!) cache, Tensor latent, Tensor k_rope, Tensor slots, Tensor? scale")
def mla_write_cache(cache: Tensor, latent: Tensor, k_rope: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    count = cache.shape[:2].numel()
    if len(outside := slots[slots >= count]):
        refuse_on_cpu(cache, f"slots must be below {count}, got {outside[0].item()}")
    kept = (slots >= 0) & (slots < count)
    values = torch.cat([latent.float(), k_rope.float()], 1)[kept]
    rows = values.to(cache.dtype)
    if scale is not None:
        encode(rows, values, scale)
    cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = rows


@fallback("mla_gather_cache", f"Tensor(a!) out, {_PAGED}, Tensor? scale")
def mla_gather_cache(out: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: Tensor | None) -> None:
    counts = lengths.tolist()
    sequences = [_rows_of(cache, pages, count, scale) for pages, count in zip(table, counts, strict=True)]
    if sum(counts) > len(out):
        refuse_on_cpu(cache, f"total must be at least the sum of seq_lens, {sum(counts)}, got {len(out)}")
    for rows, count in zip(sequences, counts, strict=True):
        part, out = out.tensor_split([max(count, 0)])
        part[:] = torch.nan if rows is None else rows[: len(part)]
    out.zero_()


@fallback("mla_plan", "Tensor(a!) out, Tensor lengths")
def mla_plan(out: Tensor, lengths: Tensor) -> None:
    # As `PlanArgs` has it, since a kernel may be given this plan.
    costs = torch.nn.functional.pad(2 + (lengths.long().clamp(1, 2**30) + 63) // 64, (1, 0))
    out.copy_(torch.cat([costs.cumsum(0), costs.amax(0, keepdim=True)]))


@fallback("mla_decode", f"{_RESULTS}, Tensor q, {_PAGED}, float scale, Tensor? cache_scale, Tensor? q_scale")
def mla_decode(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    cache_scale: Tensor | None,
    q_scale: Tensor | None,
) -> None:
    results = torch.full_like(out, torch.nan), torch.full_like(lse, torch.nan)
    for i, length in enumerate(lengths.tolist()):
        if (rows := _rows_of(cache, table[i], length, cache_scale)) is not None:
            keys = rows[:, None]
            _attend(results[0][i], results[1][i], _values(q[i], q_scale), keys, keys[..., : out.shape[-1]], scale, True)
    out.copy_(results[0])
    lse.copy_(results[1])


def _runs(name: str, starts: Tensor, tokens: int) -> list[slice]:
    ends = starts.tolist()
    if ends[0] != 0 or ends != sorted(ends) or ends[-1] > tokens:
        raise IndexError(f"{name} must rise from 0 to at most {tokens}, got {ends!r:.80}")
    return [slice(*each) for each in pairwise(ends)]


@fallback(
    "mla_prefill",
    f"{_RESULTS}, Tensor q, Tensor k, Tensor v, Tensor q_starts, Tensor k_starts, float scale, bool causal",
)
def mla_prefill(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    scale: float,
    causal: bool,
) -> None:
    runs = zip(_runs("cu_seqlens_q", q_starts, len(q)), _runs("cu_seqlens_k", k_starts, len(k)), strict=True)
    out.zero_()
    lse.fill_(-torch.inf)
    for queries, keys in runs:
        _attend(out[queries], lse[queries], q[queries], k[keys], v[keys], scale, causal)


@fallback("merge_attention", f"{_RESULTS}, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b")
def merge_attention(out: Tensor, lse: Tensor, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> None:
    lses = torch.stack([lse_a, lse_b])
    is_empty = lses.isinf()
    lses.masked_fill_(is_empty, -torch.inf)
    parts = torch.stack([out_a, out_b]).float() * lses.softmax(0)[..., None]
    out.copy_(parts.masked_fill_(is_empty[..., None], 0).sum(0))
    lse.copy_(lses.logsumexp(0))
