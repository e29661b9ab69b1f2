from torch import Tensor

from ferrule.native.fallback import fallback


@fallback("moe_route", "Tensor(a!) weights, Tensor(b!) ids, Tensor logits, bool normalize")
def moe_route(weights: Tensor, ids: Tensor, logits: Tensor, normalize: bool) -> None:
    chosen = ids.shape[-1]
    ordered, experts = logits.float().sort(dim=-1, descending=True, stable=True)
    weights.copy_((ordered[..., :chosen] if normalize else ordered).softmax(-1)[..., :chosen])
    ids.copy_(experts[..., :chosen])


@fallback("moe_combine", "Tensor(a!) out, Tensor results, Tensor weights")
def moe_combine(out: Tensor, results: Tensor, weights: Tensor) -> None:
    out.copy_((results.float() * weights.float().unsqueeze(-1)).sum(-2))
