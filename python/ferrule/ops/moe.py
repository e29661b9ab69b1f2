"""What comes before and after the products of a mixture of experts."""

from torch import Tensor

from ferrule.ops._arguments import pair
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
