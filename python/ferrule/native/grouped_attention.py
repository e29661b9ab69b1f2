import torch
from torch import Tensor

from ferrule.native.fallback import fallback
from ferrule.ops.attention import PAIRS

_ANGLES = "Tensor cos, Tensor sin"


def _turned(x: Tensor, cos: Tensor, sin: Tensor, pairs: str = "halves") -> Tensor:
    turning, rest = x.float().tensor_split([cos.shape[-1]], -1)
    if pairs != "halves":
        turning = turning.unflatten(-1, (-1, 2)).mT.flatten(-2)
    low, high = turning.chunk(2, -1)
    turned = turning * cos.float().unsqueeze(-2) + torch.cat([-high, low], -1) * sin.float().unsqueeze(-2)
    if pairs == "adjacent":
        turned = turned.unflatten(-1, (2, -1)).mT.flatten(-2)
    return torch.cat([turned, rest], -1)


@fallback("rope", f"Tensor(a!) q_out, Tensor(b!) k_out, Tensor q, Tensor k, {_ANGLES}, int pairs")
def rope(q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairs: int) -> None:
    q_out.copy_(_turned(q, cos, sin, PAIRS[pairs]))
    k_out.copy_(_turned(k, cos, sin, PAIRS[pairs]))


@fallback(
    "rope_write_cache",
    f"Tensor(a!) out, Tensor(b!) keys, Tensor(c!) values, Tensor q, Tensor k, Tensor v, {_ANGLES}, Tensor slots",
)
def rope_write_cache(
    out: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, slots: Tensor
) -> None:
    outside = slots >= keys.shape[2]
    if slots.device.type == "cpu" and outside.any():
        raise IndexError(f"slots must be below {keys.shape[2]}, got {slots[outside][0].item()}")
    sequence, token = ((slots >= 0) & ~outside).nonzero(as_tuple=True)
    slot = slots[sequence, token].long()
    keys[sequence, :, slot] = _turned(k, cos, sin)[sequence, token].to(keys.dtype)
    values[sequence, :, slot] = v[sequence, token]
    out.copy_(_turned(q, cos, sin))


@fallback(
    "attention",
    "Tensor(a!) out, Tensor q, Tensor keys, Tensor values, Tensor? lengths, Tensor? mask, float? scale, bool causal, "
    "int? window, float? softcap",
)
def attention(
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
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    seen_values = values.float().masked_fill(~sees.any(1)[:, None, :, None], 0)
    result = torch.einsum("bhgqk,bhkd->bqhgd", weights, seen_values).flatten(2, 3)
    out.copy_(result.masked_fill(outside.view(-1, 1, 1, 1), torch.nan))
