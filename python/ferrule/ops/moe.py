"""What comes before and after the GEMMs of a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from ferrule.ops._arguments import pair
from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback
from ferrule.ops._inference import call, write, write_pair
from ferrule.runtime.library import ops

_route = ops.moe_route.default
_route_into = ops.moe_route_into.default
_combine = ops.moe_combine.default
_combine_into = ops.moe_combine_into.default


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool = True,
    sigmoid: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(weights, ids)`, each `[..., top_k]`: the experts with the largest logits, and their softmax.

    That is taken over the chosen experts if `normalize`, and otherwise over all. Of a tie, the lower expert wins.

    As in DeepSeek, scores may be sigmoids, with a `bias [E]` that counts for the choice alone, and only the best
    `top_groups` of `groups` runs of experts may take part. The weights are multiplied by `scale`.
    """
    options = normalize, sigmoid, bias, groups, groups if top_groups is None else top_groups, scale
    if out is None:
        return call(_route, logits, top_k, *options)
    weights, ids = pair("moe_route", out)
    if weights.shape[-1:] != (top_k,):
        raise ValueError(f"moe_route: out[0] must have rows of top_k = {top_k}, got shape {list(weights.shape)}")
    return write_pair(_route_into, (weights, ids), logits, *options)


def moe_combine(results: Tensor, weights: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`[..., N]`: the sum of `results [..., k, N]`, each times its one of `weights [..., k]`."""
    return call(_combine, results, weights) if out is None else write(_combine_into, out, results, weights)


@fake("moe_route")
def _moe_route_fake(logits: Tensor, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    shape = [*logits.shape[:-1], top_k]
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


@fake("moe_combine")
def _moe_combine_fake(results: Tensor, weights: Tensor) -> Tensor:
    return results.new_empty([*results.shape[:-2], results.shape[-1]])


def _best(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


@fallback("moe_route")
def _moe_route_fallback(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    normalize: bool,
    sigmoid: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
) -> None:
    logits = logits.float()
    ranked = (logits if bias is None else logits.sigmoid() + bias).unflatten(-1, (groups, logits.shape[-1] // groups))
    merits = ranked.topk(min(1 if bias is None else 2, ranked.shape[-1])).values.sum(-1)
    is_dropped = _best(merits).argsort(-1) >= top_groups
    experts = _best(ranked.masked_fill(is_dropped[..., None], -torch.inf).flatten(-2))[..., : ids.shape[-1]]
    if sigmoid:
        scores = logits.gather(-1, experts).sigmoid()
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20) if normalize else scores
    else:
        scores = logits.gather(-1, experts).softmax(-1) if normalize else logits.softmax(-1).gather(-1, experts)
    weights.copy_(scores * scale)
    ids.copy_(experts)


@fallback("moe_combine")
def _moe_combine_fallback(out: Tensor, results: Tensor, weights: Tensor) -> None:
    out.copy_((results.float() * weights.float().unsqueeze(-1)).sum(-2))
