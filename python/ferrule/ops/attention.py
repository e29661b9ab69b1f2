"""Rotary embedding and grouped-query attention. Tokens are `[B, S, heads, D]`, and caches `[B, heads, slots, D]`."""

from typing import Any

import torch
from torch import Tensor

from ferrule.ops._arguments import number_of, pair, result_dtype
from ferrule.ops._fakes import derive_fakes, fake
from ferrule.ops._fallback import fallback, refuse_on_cpu
from ferrule.ops._inference import call, call_with_state, write, write_pair
from ferrule.runtime.library import ops

PAIRS = ("halves", "adjacent", "adjacent_to_halves")

_rope = ops.rope.default
_rope_into = ops.rope_into.default
_write_cache = ops.rope_write_cache.default
_write_cache_into = ops.rope_write_cache_into.default
_cos_sin = ops.rope_cos_sin.default
_cos_sin_into = ops.rope_cos_sin_into.default
_attention = ops.attention.default
_attention_into = ops.attention_into.default


def rope_cos_sin(
    positions: Tensor,
    inv_freq: Tensor,
    *,
    axes: Tensor | None = None,
    scale: float = 1.0,
    dtype: torch.dtype = torch.float32,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(cos, sin)` for `rope`, each `[B, S, R]` and times `scale`, from `positions [B, S]` and `inv_freq [R / 2]`.

    For M-RoPE the positions are `[A, B, S]`, and `axes [R / 2]` names the axis that each frequency follows. With `out`,
    the results take its dtype.
    """
    arguments = positions, inv_freq, axes, scale
    if out is None:
        return call(_cos_sin, *arguments, result_dtype("rope_cos_sin", dtype, None))
    return write_pair(_cos_sin_into, pair("rope_cos_sin", out), *arguments)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, pairs: str = "halves", out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k`, over the first R channels. `cos` and `sin` are `[B, S, R]`.

    With `pairs="adjacent"`, channels 2i and 2i + 1 rotate by angle i. `"adjacent_to_halves"` puts the even ones first.
    """
    arguments = q, k, cos, sin, number_of("rope", "pairs", pairs, PAIRS)
    return call(_rope, *arguments) if out is None else write_pair(_rope_into, pair("rope", out), *arguments)


def rope_write_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the rotated `q`. Writes the rotated `k` and the plain `v` to their sequence's cache, at `slots [B, S]`.

    A negative slot is skipped. One past the cache raises on the CPU, and is skipped on a GPU.
    """
    return call_with_state(_write_cache, _write_cache_into, out, (key_cache, value_cache), q, k, v, cos, sin, slots)


def attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attention over the first `seq_lens [B]` slots of each sequence's cache, by default all of them.

    If `causal`, query i of S sees the keys up to `length - S + i`, and with a `window` only the last so many. A bool
    `mask [B, S, slots]` hides more. A query that sees no key gives zeros. `sinks [heads]` is one more logit in each
    head's softmax, with no value.
    """
    arguments = q, key_cache, value_cache, seq_lens, mask, scale, causal, window, softcap, sinks
    return call(_attention, *arguments) if out is None else write(_attention_into, out, *arguments)


derive_fakes("attention")


@fake("rope_cos_sin")
def _rope_cos_sin_fake(
    positions: Tensor, inv_freq: Tensor, axes: Tensor | None, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = [*positions.shape[-2:], 2 * inv_freq.shape[0]]
    return positions.new_empty(shape, dtype=dtype), positions.new_empty(shape, dtype=dtype)


@fake("rope")
def _rope_fake(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


@fake("rope_write_cache")
def _rope_write_cache_fake(key_cache: Tensor, value_cache: Tensor, q: Tensor, *others: Tensor) -> Tensor:
    return q.new_empty(q.shape)


@fallback("rope_cos_sin")
def _rope_cos_sin_fallback(
    cos: Tensor, sin: Tensor, positions: Tensor, inv_freq: Tensor, axes: Tensor | None, scale: float
) -> None:
    if cos.numel() == 0:
        return
    followed = positions.float().unsqueeze(-1)
    if axes is not None:
        count = len(positions)
        outside = (axes < 0) | (axes >= count)
        if outside.any():
            refuse_on_cpu(axes, f"axes must be in [0, {count}), got {axes[outside][0].item()}")
        padded = torch.cat([positions.float(), cos.new_full([1, *cos.shape[:2]], torch.nan, dtype=torch.float32)])
        followed = padded[axes.masked_fill(outside, count)].permute(1, 2, 0)
    angles = (followed * inv_freq.float()).repeat(1, 1, 2)
    cos.copy_(angles.cos() * scale)
    sin.copy_(angles.sin() * scale)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, pairs: str = "halves") -> Tensor:
    rotary, rest = x.float().tensor_split([cos.shape[-1]], -1)
    if pairs != "halves":
        rotary = rotary.unflatten(-1, (-1, 2)).mT.flatten(-2)
    low, high = rotary.chunk(2, -1)
    rotated = rotary * cos.float().unsqueeze(-2) + torch.cat([-high, low], -1) * sin.float().unsqueeze(-2)
    if pairs == "adjacent":
        rotated = rotated.unflatten(-1, (2, -1)).mT.flatten(-2)
    return torch.cat([rotated, rest], -1)


@fallback("rope")
def _rope_fallback(q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairs: int) -> None:
    q_out.copy_(_rotated(q, cos, sin, PAIRS[pairs]))
    k_out.copy_(_rotated(k, cos, sin, PAIRS[pairs]))


@fallback("rope_write_cache")
def _rope_write_cache_fallback(
    out: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, slots: Tensor
) -> None:
    outside = slots >= keys.shape[2]
    if slots.device.type == "cpu" and outside.any():
        raise IndexError(f"slots must be below {keys.shape[2]}, got {slots[outside][0].item()}")
    sequence, token = ((slots >= 0) & ~outside).nonzero(as_tuple=True)
    slot = slots[sequence, token].long()
    keys[sequence, :, slot] = _rotated(k, cos, sin)[sequence, token].to(keys.dtype)
    values[sequence, :, slot] = v[sequence, token]
    out.copy_(_rotated(q, cos, sin))


@fallback("attention")
def attention_formula(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> None:
    if out.numel() == 0:
        return
    sequences, queries, _, size = q.shape
    _, key_heads, capacity, _ = keys.shape
    lengths = torch.full([sequences], capacity, device=q.device) if lengths is None else lengths.long()
    outside = (lengths < 0) | (lengths > capacity)
    if q.device.type == "cpu" and outside.any():
        raise IndexError(f"seq_lens must be in [0, {capacity}], got {lengths[outside][0].item()}")
    ends = lengths.view(-1, 1, 1) - causal * torch.arange(queries - 1, -1, -1, device=q.device).view(-1, 1)
    behind = ends - torch.arange(capacity, device=q.device)
    sees = behind > 0 if window is None else (behind > 0) & (behind <= window)
    if mask is not None:
        sees = sees & mask

    scores = torch.einsum("bqhgd,bhkd->bhgqk", q.float().unflatten(2, (key_heads, -1)), keys.float())
    scores *= size**-0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    hidden = ~sees[:, None, None]
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().reshape(key_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    probabilities = scores.softmax(-1)[..., :capacity].masked_fill(hidden, 0)
    seen_values = values.float().masked_fill(~sees.any(1)[:, None, :, None], 0)
    result = torch.einsum("bhgqk,bhkd->bqhgd", probabilities, seen_values).flatten(2, 3)
    out.copy_(result.masked_fill(outside.view(-1, 1, 1, 1), torch.nan))
