"""Rotary embedding and grouped-query attention. Tokens are `[B, S, heads, D]`, and caches `[B, heads, slots, D]`."""

from torch import Tensor

from ferrule.ops._arguments import number_of, pair
from ferrule.ops._inference import call, call_with_state, write, write_pair
from ferrule.runtime.library import ops

PAIRS = ("halves", "adjacent", "adjacent_to_halves")

_rope = ops.rope.default
_rope_into = ops.rope_into.default
_write_cache = ops.rope_write_cache.default
_write_cache_into = ops.rope_write_cache_into.default
_attention = ops.attention.default
_attention_into = ops.attention_into.default


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, pairs: str = "halves", out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k`, over the first R channels. `cos` and `sin` are `[B, S, R]`.

    With `pairs="adjacent"`, channels 2i and 2i + 1 turn by angle i. `"adjacent_to_halves"` puts the even ones first.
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
    """Returns the turned `q`, and writes the turned `k` and the plain `v` to their sequence's cache, at `slots [B, S]`.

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
    out: Tensor | None = None,
) -> Tensor:
    """Attention over the first `seq_lens [B]` slots of each sequence's cache, by default all of them.

    If `causal`, query i of S sees the keys up to `length - S + i`, and with a `window` only the last so many. A bool
    `mask [B, S, slots]` hides more. A query that sees no key gives zeros.
    """
    arguments = q, key_cache, value_cache, seq_lens, mask, scale, causal, window, softcap
    return call(_attention, *arguments) if out is None else write(_attention_into, out, *arguments)
