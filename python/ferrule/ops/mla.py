"""Multi-head latent attention. An `lse` is a natural log, and a query that sees no key gives zeros and -inf."""

import torch
from torch import Tensor

from ferrule.ops._arguments import pair
from ferrule.ops._inference import call, needs_grad, write, write_pair
from ferrule.runtime.library import ops

Attended = tuple[Tensor, Tensor]

_write_cache = ops.mla_write_cache.default
_gather = ops.mla_gather_cache.default
_gather_into = ops.mla_gather_cache_into.default
_plan = ops.mla_plan.default
_plan_into = ops.mla_plan_into.default
_decode = ops.mla_decode.default
_decode_into = ops.mla_decode_into.default
_prefill = ops.mla_prefill.default
_prefill_into = ops.mla_prefill_into.default
_merge = ops.merge_attention.default
_merge_into = ops.merge_attention_into.default


def mla_write_cache(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *, cache_scale: Tensor | None = None
) -> None:
    """Joins `latent [T, L]` and `k_rope [T, R]` in `cache [pages, page_size, L + R]`. A negative slot is skipped."""
    arguments = cache, latent, k_rope, slots, cache_scale
    if needs_grad(*arguments):  # The cache takes no part in the graph.
        _write_cache(*(each.detach() if isinstance(each, Tensor) else each for each in arguments))
    else:
        _write_cache(*arguments)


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
    out = pair("mla_decode", out)
    if out[0].shape[-1:] != (latent_dim,):
        raise ValueError(f"mla_decode: out[0] must have rows of latent_dim = {latent_dim}, got {list(out[0].shape)}")
    return write_pair(_decode_into, out, *arguments)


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
