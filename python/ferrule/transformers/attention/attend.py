"""Ferrule's attention functions. Each gives the results of the implementation that it takes the place of."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ferrule.ops.attention import attention
from ferrule.runtime.backends import is_recording
from ferrule.transformers.attention.blocks import attend_in_blocks
from ferrule.transformers.attention.eager import eager_function, is_usual_formula
from ferrule.transformers.attention.masks import causal_of
from ferrule.transformers.attention.probe import AttentionProbe
from ferrule.transformers.modules.replacement import is_watched, suits_kernels, vendor_wins_prefill

MAX_HEAD_SIZE = 512

Result = tuple[Tensor, Tensor | None]


def is_plain_matrix(mask: Any) -> bool:
    """Of bools, and the same for all heads."""
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1


def _fits_op(q: Tensor, k: Tensor, v: Tensor, named: dict[str, Any]) -> bool:
    if named.get("dropout") or named.get("position_bias") is not None or q.dim() != 4 or k.shape != v.shape:
        return False
    is_alike = q.dtype == k.dtype == v.dtype and len(q) == len(k) and q.shape[3] == k.shape[3] <= MAX_HEAD_SIZE
    return is_alike and suits_kernels(q) and (q.shape[2] == 1 or is_recording() or not vendor_wins_prefill(q))


def _in_op(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, **options: Any) -> Tensor | None:
    """None if the op cannot take the mask. `is_causal` holds where there is none."""
    q, causal = q.transpose(1, 2), causal_of(mask)
    # The keys of a recorded step hold more than the original cache would return.
    place, window = getattr(k, "step_place", (None, None))
    if causal is not None and causal.keys == k.shape[2]:
        window = min(filter(None, (window, causal.window)), default=None)
        seen = None if causal.key_mask is None else causal.key_mask[:, None]
        return attention(q, k, v, causal.lengths, window=window, mask=seen, **options)
    if mask is not None and not (is_plain_matrix(mask) and mask.shape[3] == k.shape[2]):
        return None
    seen = None if mask is None else mask[:, 0]
    if place is not None:
        return attention(q, k, v, place.lengths, window=window, mask=seen, **options)
    if mask is None and is_causal and q.shape[1] > 1:  # They are the first tokens, even in a cache of fixed size.
        return attention(q, k[:, :, : q.shape[1]], v[:, :, : q.shape[1]], **options)
    return attention(q, k, v, causal=False, mask=seen, **options)


def _in_function(function: Callable[..., Result], module: nn.Module, *heads: Any, **named: Any) -> Result:
    """In blocks, for a function that looks at nothing but its arguments."""
    *qkv, mask = heads
    causal = causal_of(mask)
    if (
        causal is None
        or causal.lengths is not None
        or (causal.queries, causal.keys) != (qkv[0].shape[2], qkv[1].shape[2])
    ):
        return function(module, *heads, **named)

    def attend(q: Tensor, k: Tensor, v: Tensor, part: Tensor) -> Tensor:
        return function(module, q, k, v, part, **named)[0]

    return attend_in_blocks(attend, qkv[0], qkv[1], qkv[2], causal, batched=function is sdpa_attention_forward), None


def attend_as_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> Result:
    if (spy := AttentionProbe.among(attention_mask, named)) is not None:
        return spy.attend(query, key, value, named), None
    # SDPA refuses a cap in some releases, and ignores it in others. A step comes after a prefill that it has taken.
    if (named.get("softcap") is None or is_recording()) and _fits_op(query, key, value, named):
        is_causal = getattr(module, "is_causal", True) if named.get("is_causal") is None else named["is_causal"]
        result = _in_op(query, key, value, attention_mask, is_causal, scale=named.get("scaling"))
        if result is not None:
            return result, None
    if named.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **named)
    return _in_function(sdpa_attention_forward, module, query, key, value, attention_mask, **named)


def may_skip_eager(module: nn.Module, heads: tuple[int, int], named: dict[str, Any]) -> bool:
    """Only the model's own function gives the probabilities, which a hook may want."""
    wants_probabilities = not is_recording() and (named.get("output_attentions") or is_watched(module))
    if wants_probabilities or torch.compiler.is_compiling():
        return False
    function = eager_function(module)
    return function is not None and is_usual_formula(function, module, heads, named)


def attend_as_eager(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **named: Any
) -> Result:
    if not rest and (spy := AttentionProbe.among(attention_mask, named)) is not None:
        return spy.attend(query, key, value, named), None
    function: Any = eager_function(module)
    if rest or not may_skip_eager(module, (query.shape[1], key.shape[1]), named):
        return function(module, query, key, value, attention_mask, *rest, **named)
    if _fits_op(query, key, value, named):
        options = {"scale": named.get("scaling"), "softcap": named.get("softcap"), "sinks": named.get("s_aux")}
        if (result := _in_op(query, key, value, attention_mask, False, **options)) is not None:
            return result, None
    causal = causal_of(attention_mask)
    if causal is not None and named.get("softcap") is None and named.get("s_aux") is None and key.shape == value.shape:
        function = sdpa_attention_forward  # It keeps no scores in memory.
        if causal.window is None and causal.key_mask is None and query.shape[2] == key.shape[2] == causal.queries:
            return function(module, query, key, value, None, **named | {"is_causal": True})
    return _in_function(function, module, query, key, value, attention_mask, **named)
