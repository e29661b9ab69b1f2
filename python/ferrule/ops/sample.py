"""Choosing the next token."""

import math
from typing import Any

import torch
from torch import Tensor

from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback
from ferrule.runtime.library import ops

_sample = ops.sample.default
_sample_into = ops.sample_into.default


def sample(
    logits: Tensor,
    seeds: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seen: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`[...]`: a token for each row of `logits [..., V]`, drawn with its one of the integer `seeds [...]`.

    With no seeds it is the best token. The penalty applies where the bools of `seen [..., V]` are true. A row that
    holds NaN or +inf, or only -inf, gives -1.
    """
    arguments = logits, seeds, seen, repetition_penalty, temperature, top_k, top_p, min_p
    with torch.no_grad():
        if out is None:
            return _sample(*arguments)
        _sample_into(out, *arguments)
    return out


@fake("sample")
def _sample_fake(logits: Tensor, *options: Any) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def _waiting_times(seeds: Tensor, vocabulary: int) -> Tensor:
    """The noise of src/kernel/sampling.h, in int64, whose products wrap and whose shifts keep the sign."""

    def mixed(word: Tensor, bits: int, rounds: list[tuple[int, int]]) -> Tensor:
        for shift, factor in rounds:
            word = (word ^ (word >> shift) & ((1 << bits - shift) - 1)) * (factor - (factor >> 63 << 64))
            word = word if bits == 64 else word & 0xFFFFFFFF
        return word

    key = (seeds.long()[..., None] + 1) * (0x9E3779B97F4A7C15 - (1 << 64))
    key = mixed(key, 64, [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)])
    rounds = [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]
    word = mixed(torch.arange(vocabulary, device=seeds.device) ^ key & 0xFFFFFFFF, 32, rounds)
    word = mixed((word + (key >> 32)) & 0xFFFFFFFF, 32, rounds)
    return -torch.log1p((word >> 1 | 1).float() * -(2.0**-31))


def sample_in_pytorch(
    logits: Tensor,
    seeds: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seen: Tensor | None = None,
) -> Tensor:
    scores = logits.float()
    if seen is not None:
        scores = torch.where(
            seen, torch.where(scores < 0, scores * repetition_penalty, scores / repetition_penalty), scores
        )
    best, tokens = scores.max(-1, keepdim=True)
    if seeds is not None:
        ranked = scores.sort(-1, descending=True).values
        chances = ((ranked - best) / temperature).exp()
        is_kept = ranked >= ranked[..., min(top_k or math.inf, ranked.shape[-1]) - 1, None]  # type: ignore[index]
        totals = (chances * is_kept).cumsum(-1)
        if top_p < 1:
            is_kept &= totals - chances < top_p * totals[..., -1:]
        floor = torch.where(is_kept & (chances >= min_p), ranked, best).amin(-1, keepdim=True)
        race = ((scores - best) / temperature).exp() / _waiting_times(seeds, scores.shape[-1])
        tokens = torch.where(scores >= floor, race, -1).argmax(-1, keepdim=True)
    return torch.where(best.isfinite(), tokens, -1)[..., 0]


@fallback("sample")
def _sample_fallback(out: Tensor, logits: Tensor, seeds: Tensor | None, seen: Tensor | None, *numbers: Any) -> None:
    names = "repetition_penalty", "temperature", "top_k", "top_p", "min_p"
    out.copy_(sample_in_pytorch(logits, seeds, seen=seen, **dict(zip(names, numbers, strict=True))))
