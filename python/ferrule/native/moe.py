import torch
from torch import Tensor

from ferrule.native.fallback import fallback


def _best(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


@fallback(
    "moe_route",
    "Tensor(a!) weights, Tensor(b!) ids, Tensor logits, bool normalize, bool sigmoid, Tensor? bias, int groups, "
    "int top_groups, float scale",
)
def moe_route(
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


@fallback("moe_combine", "Tensor(a!) out, Tensor results, Tensor weights")
def moe_combine(out: Tensor, results: Tensor, weights: Tensor) -> None:
    out.copy_((results.float() * weights.float().unsqueeze(-1)).sum(-2))
