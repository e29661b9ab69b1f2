"""The ops of Ferrule that a recording takes in place of PyTorch's. Each has the same bits, or is NotImplemented."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ferrule.ops.elementwise import multiply_add
from ferrule.ops.quant import quantized_embedding
from ferrule.runtime.quant_type import FLOAT_TYPES


def _arithmetic(role: str, in_place: bool, x: Tensor, other: Tensor | float, alpha: float = 1) -> Any:
    if x.dtype not in FLOAT_TYPES or alpha != 1:
        return NotImplemented
    if not isinstance(other, Tensor):
        # PyTorch's back ends differ in whether they round a number to a 16-bit dtype first.
        with _disable_current_modes():
            other = torch.tensor(other, dtype=torch.float32)
            if other.to(x.dtype) != other:
                return NotImplemented
            other = other.to(x)
    fits = other.dim() <= x.dim() and all(a in (1, b) for a, b in zip(other.shape[::-1], x.shape[::-1], strict=False))
    if other.dtype != x.dtype or not fits:
        return NotImplemented
    return multiply_add(x, **{role: other}, out=x if in_place else None)


def _copy(out: Tensor, x: Tensor, non_blocking: bool = False) -> Any:
    if out.dtype not in FLOAT_TYPES or x.dtype not in FLOAT_TYPES or x.device != out.device:
        return NotImplemented
    rows = out.unsqueeze(0) if out.dim() == 0 else out
    torch.ops.ferrule.dequantize_into(rows, x.expand(rows.shape), FLOAT_TYPES[x.dtype], 0)
    return out


def _cast(x: Tensor, non_blocking: bool = False, **options: Any) -> Any:
    return _copy(torch.empty_like(x, **options), x)


def _embedding(weight: Tensor, ids: Tensor, *gradient_options: Any, **more_of_them: Any) -> Any:
    if weight.dtype not in FLOAT_TYPES:
        return NotImplemented
    return quantized_embedding(ids, weight, FLOAT_TYPES[weight.dtype], weight.dtype)


_aten = torch.ops.aten
STAND_INS: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: partial(_arithmetic, "addend", False),
    _aten.add_.Tensor: partial(_arithmetic, "addend", True),
    _aten.mul.Tensor: partial(_arithmetic, "factor", False),
    _aten.mul_.Tensor: partial(_arithmetic, "factor", True),
    _aten.copy_.default: _copy,
    _aten.clone.default: _cast,
    _aten._to_copy.default: _cast,
    _aten.embedding.default: _embedding,
}
