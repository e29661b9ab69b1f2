"""Quantises one of a model's matrices."""

import torch
from torch import Tensor

from ferrule.ops.quant import quantize
from ferrule.runtime.quant_type import QuantType

_CHUNK_VALUES = 1 << 22


def _guessed_importance(values: Tensor) -> Tensor:
    """Training keeps weights small where the inputs are large, so the errors of small columns count for more."""
    rows = values.flatten(0, -2)
    chunks = rows.split(max(_CHUNK_VALUES // rows.shape[-1], 1))
    squares = torch.stack([each.float().square().sum(0) for each in chunks]).sum(0)
    # A column that is nearly zero may as well be one that nothing uses.
    return (squares.mean() / squares.clamp(min=squares.median() / 16)).nan_to_num(1, 1)


def encode(values: Tensor, qtype: QuantType, *, is_embedding: bool = False, importance: Tensor | None = None) -> Tensor:
    """GGUF bytes. `importance` is the mean square of each input: `[K]`, or `[E, K]` for experts."""
    if qtype.block_size == 1 or qtype == QuantType.Q8_0:
        return quantize(values, qtype)
    if importance is None:
        # With any importance at all, the types that would only round search too.
        ones = torch.ones(values.shape[-1], device=values.device, dtype=torch.float32)
        importance = ones if is_embedding else _guessed_importance(values)
    if importance.dim() == 1:
        return quantize(values, qtype, importance=importance)
    return torch.stack([quantize(each, qtype, importance=own) for each, own in zip(values, importance, strict=True)])
