"""Multi-head latent attention. An `lse` is a natural log, and a query that sees no key gives zeros and -inf."""

from itertools import pairwise

import torch
from torch import Tensor

from ferrule.ops._arguments import pair
from ferrule.ops._fakes import derive_fakes, fake
from ferrule.ops._fallback import fallback, refuse_on_cpu
from ferrule.ops._inference import call, write, write_pair
from ferrule.ops._paged import checked_slot_count, rows_of, values_of, write_outside_graph, write_slots
from ferrule.runtime.library import ops

Attended = tuple[Tensor, Tensor]

_write_cache = ops.mla_write_cache.default
_gather = ops.mla_gather_cache.default
_gather_into = ops.mla_gather_cache_into.default
_plan = ops.mla_plan.default
_plan_into = ops.mla_plan_into.default
_decode = ops.mla_decode.default
_decode_into = ops.mla_decode_into.default
_sparse = ops.mla_sparse.default
_sparse_into = ops.mla_sparse_into.default
_prefill = ops.mla_prefill.default
_prefill_into = ops.mla_prefill_into.default
_merge = ops.merge_attention.default
_merge_into = ops.merge_attention_into.default

_QUERIES_AT_ONCE = 256  # So that memory grows with the keys alone.


def mla_write_cache(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *, cache_scale: Tensor | None = None
) -> None:
    """Joins `latent [T, L]` and `k_rope [T, R]` in `cache [pages, page_size, L + R]`. A negative slot is skipped."""
    write_outside_graph(_write_cache, cache, latent, k_rope, slots, cache_scale)


def mla_gather_cache(
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    total: int,
    *,
    cache_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`[total, L + R]`: the sequences' rows end to end, and then zeros. An FP8 cache gives bf16 by default."""
    if out is None:
        default = getattr(cache, "dtype", torch.float32) if cache_scale is None else torch.bfloat16
        return call(_gather, cache, block_table, seq_lens, cache_scale, total, dtype or default)
    if isinstance(out, Tensor) and (out.shape[:1] != (total,) or dtype not in (None, out.dtype)):
        raise ValueError(
            f"mla_gather_cache: out must have {total} rows of {dtype or out.dtype}, got {list(out.shape)}, {out.dtype}"
        )
    return write(_gather_into, out, cache, block_table, seq_lens, cache_scale)


def mla_plan(seq_lens: Tensor, *, out: Tensor | None = None) -> Tensor:
    """What `mla_decode` needs to share out these lengths evenly, made on the device. It serves every layer."""
    return _plan(seq_lens) if out is None else write(_plan_into, out, seq_lens)


def mla_decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    *,
    latent_dim: int = 512,
    cache_scale: Tensor | None = None,
    q_scale: Tensor | None = None,
    plan: Tensor | None = None,
    out: Attended | None = None,
) -> Attended:
    """`(out, lse)` of `q [B, Sq, H, L + R]`. A cache row is the key, and its first `latent_dim` channels the value.

    `seq_lens` counts the queries: query i sees the keys up to `length - Sq + i`.
    """
    arguments = q, cache, block_table, seq_lens, scale, cache_scale, q_scale, plan
    if out is None:
        return call(_decode, *arguments, latent_dim)
    return write_pair(_decode_into, _latent_pair("mla_decode", out, latent_dim), *arguments)


def _latent_pair(op: str, out: Attended, latent_dim: int) -> Attended:
    out = pair(op, out)
    if out[0].shape[-1:] != (latent_dim,):
        raise ValueError(f"{op}: out[0] must have rows of latent_dim = {latent_dim}, got {list(out[0].shape)}")
    return out


def mla_sparse(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    *,
    latent_dim: int = 512,
    cache_scale: Tensor | None = None,
    q_scale: Tensor | None = None,
    out: Attended | None = None,
) -> Attended:
    """As `mla_decode`, but each token of `q [T, H, L + R]` sees the rows at its `slots [T, k]`, unless negative."""
    arguments = q, cache, slots, scale, cache_scale, q_scale
    if out is None:
        return call(_sparse, *arguments, latent_dim)
    return write_pair(_sparse_into, _latent_pair("mla_sparse", out, latent_dim), *arguments)


def mla_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scale: float,
    *,
    causal: bool = True,
    out: Attended | None = None,
) -> Attended:
    """`(out, lse)` of `q [Tq, H, D]` over `k [Tk, H, D]` and `v [Tk, H, Dv]`. A causal mask aligns to the end."""
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal
    return (
        call(_prefill, *arguments) if out is None else write_pair(_prefill_into, pair("mla_prefill", out), *arguments)
    )


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out: Attended | None = None
) -> Attended:
    """The attention over the keys of both parts. One whose `lse` is infinite is empty."""
    arguments = out_a, lse_a, out_b, lse_b
    return (
        call(_merge, *arguments) if out is None else write_pair(_merge_into, pair("merge_attention", out), *arguments)
    )


derive_fakes("mla_write_cache")


@fake("mla_gather_cache")
def _mla_gather_cache_fake(
    cache: Tensor, table: Tensor, lengths: Tensor, scale: Tensor | None, total: int, dtype: torch.dtype
) -> Tensor:
    return cache.new_empty([total, cache.shape[-1]], dtype=dtype)


@fake("mla_plan")
def _mla_plan_fake(lengths: Tensor) -> Tensor:
    return lengths.new_empty([lengths.shape[-1] + 2], dtype=torch.int64)


def _attended(q: Tensor, width: int) -> tuple[Tensor, Tensor]:
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    return q.new_empty([*q.shape[:-1], width], dtype=dtype), q.new_empty(q.shape[:-1], dtype=torch.float32)


fake("mla_decode", "mla_sparse")(lambda q, *others: _attended(q, others[-1]))
fake("mla_prefill")(lambda q, k, v, *others: _attended(q, v.shape[-1]))
fake("merge_attention")(lambda out, *others: _attended(out, out.shape[-1]))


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


@fallback("mla_write_cache")
def _mla_write_cache_fallback(
    cache: Tensor, latent: Tensor, k_rope: Tensor, slots: Tensor, scale: Tensor | None
) -> None:
    write_slots(cache, torch.cat([latent.float(), k_rope.float()], 1), slots, scale)


@fallback("mla_gather_cache")
def _mla_gather_cache_fallback(
    out: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: Tensor | None
) -> None:
    counts = lengths.tolist()
    sequences = [rows_of(cache, pages, count, scale) for pages, count in zip(table, counts, strict=True)]
    if sum(counts) > len(out):
        refuse_on_cpu(cache, f"total must be at least the sum of seq_lens, {sum(counts)}, got {len(out)}")
    for rows, count in zip(sequences, counts, strict=True):
        part, out = out.tensor_split([max(count, 0)])
        part[:] = torch.nan if rows is None else rows[: len(part)]
    out.zero_()


@fallback("mla_plan")
def _mla_plan_fallback(out: Tensor, lengths: Tensor) -> None:
    # As `PlanArgs` has it, since a kernel may be given this plan.
    costs = torch.nn.functional.pad(2 + (lengths.long().clamp(1, 2**30) + 63) // 64, (1, 0))
    out.copy_(torch.cat([costs.cumsum(0), costs.amax(0, keepdim=True)]))


@fallback(  # Without the plan.
    "mla_decode",
    "Tensor(a!) out, Tensor(b!) lse, Tensor q, Tensor cache, Tensor table, Tensor lengths, float scale, "
    "Tensor? cache_scale, Tensor? q_scale",
)
def _mla_decode_fallback(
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
        if (rows := rows_of(cache, table[i], length, cache_scale)) is not None:
            keys = rows[:, None]
            _attend(
                results[0][i], results[1][i], values_of(q[i], q_scale), keys, keys[..., : out.shape[-1]], scale, True
            )
    out.copy_(results[0])
    lse.copy_(results[1])


@fallback("mla_sparse")
def _mla_sparse_fallback(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    cache_scale: Tensor | None,
    q_scale: Tensor | None,
) -> None:
    count, size = checked_slot_count(cache, slots), max(cache.shape[1], 1)
    for token, row in enumerate(slots.long()):
        one, own = slice(token, token + 1), row[row >= 0]
        if (own >= count).any():
            out[one], lse[one] = torch.nan, torch.nan
            continue
        keys = values_of(cache[own // size, own % size], cache_scale)[:, None]
        _attend(out[one], lse[one], values_of(q[one], q_scale), keys, keys[..., : out.shape[-1]], scale, False)


def _runs(name: str, starts: Tensor, tokens: int) -> list[slice]:
    ends = starts.tolist()
    if ends[0] != 0 or ends != sorted(ends) or ends[-1] > tokens:
        raise IndexError(f"{name} must rise from 0 to at most {tokens}, got {ends!r:.80}")
    return [slice(*each) for each in pairwise(ends)]


@fallback("mla_prefill")
def _mla_prefill_fallback(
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


@fallback("merge_attention")
def _merge_attention_fallback(
    out: Tensor, lse: Tensor, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> None:
    lses = torch.stack([lse_a, lse_b])
    is_empty = lses.isinf()
    lses.masked_fill_(is_empty, -torch.inf)
    parts = torch.stack([out_a, out_b]).float() * lses.softmax(0)[..., None]
    out.copy_(parts.masked_fill_(is_empty[..., None], 0).sum(0))
    lse.copy_(lses.logsumexp(0))
