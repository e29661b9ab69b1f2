"""The ops of Ferrule that a recording takes in place of PyTorch's, with the same bits or within a rounding error.

An override gets `call`, which records one of Ferrule's ops, and the ATen op's arguments. Its tensors are all on one
device that has kernels. It returns NotImplemented for a call that it leaves to PyTorch.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.library import ops
from ferrule.runtime.quant_type import FLOAT_TYPES

Record = Callable[..., Any]

# Up to here, reading the weight is all that a GEMM costs.
_FEW_ROWS = 8
# A matrix of this many rows may be a batch's decode step. Beyond it, it is more likely a prompt.
_BATCH_ROWS = 64
_MAX_CONSTANT_ROW = 1 << 14
# As include/ferrule/activation.h numbers them.
_ACTIVATIONS = {"silu": 0, "sigmoid": 1, "gelu": 2, "gelu_tanh": 3, "relu": 5, "tanh": 7}


@functools.lru_cache(maxsize=256)
def _constant_row(value: str, width: int, device: torch.device) -> Tensor:
    """A whole row spares the kernel that would spread one value. The value is in hex, so that -0.0 is not 0.0."""
    return torch.tensor(float.fromhex(value), dtype=torch.float32, device="cpu").repeat(width).to(device)


@functools.lru_cache(maxsize=256)
def _is_exact(value: float, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or torch.tensor(value, dtype=dtype, device="cpu").item() == value


def _broadcasts(other: Tensor, x: Tensor) -> bool:
    shape, whole = other.shape, x.shape
    return shape == whole or (
        len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False))
    )


def _takes(x: Tensor, other: Tensor) -> bool:
    """Whether the result has the shape and dtype of `x`, with `other` not rounded on the way."""
    is_widest = other.dtype == x.dtype or (x.dtype == torch.float32 and other.dtype in FLOAT_TYPES)
    return x.dtype in FLOAT_TYPES and is_widest and _broadcasts(other, x)


def _may_clobber(out: Tensor, x: Tensor) -> bool:
    return out is not x and out.untyped_storage() is x.untyped_storage()


def _elementwise(call: Record, op: Any, into: Any, in_place: bool, x: Tensor, *arguments: Any) -> Tensor:
    if not in_place and x.is_contiguous():
        return call(op, x, *arguments)
    # PyTorch keeps the order of the axes in memory, and a later `view` may count on it.
    out = x if in_place else call(torch.ops.aten.empty_like.default, x)
    call(into, out, x, *arguments)
    return out


def _arithmetic(is_sum: bool, in_place: bool, call: Record, x: Any, other: Any, alpha: float = 1) -> Any:
    if alpha != 1 or not isinstance(x, Tensor) or isinstance(other, complex):
        return NotImplemented
    if not isinstance(other, Tensor):
        # PyTorch's back ends differ in whether they round an addend to a 16-bit dtype first.
        if x.dtype not in FLOAT_TYPES or (is_sum and not _is_exact(other, x.dtype)):
            return NotImplemented
        width = x.shape[-1] if x.dim() > 0 and x.shape[-1] <= _MAX_CONSTANT_ROW else 1
        other = _constant_row(float(other).hex(), width, x.device)
        other = other if x.dim() > 0 else other[0]
    elif not _takes(x, other):
        if in_place or not _takes(other, x):
            return NotImplemented
        x, other = other, x
    elif in_place and _may_clobber(x, other):
        return NotImplemented
    operands = (None, other) if is_sum else (other, None)
    return _elementwise(call, ops.multiply_add.default, ops.multiply_add_into.default, in_place, x, *operands)


def _activation(kind: str, in_place: bool, call: Record, x: Tensor) -> Any:
    if x.dtype not in FLOAT_TYPES:
        return NotImplemented
    return _elementwise(call, ops.activation.default, ops.activation_into.default, in_place, x, _ACTIVATIONS[kind])


def _gelu(call: Record, x: Tensor, approximate: str = "none") -> Any:
    kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return NotImplemented if kind is None else _activation(kind, False, call, x)


def _layer_norm(
    call: Record,
    x: Tensor,
    shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if x.dtype not in FLOAT_TYPES or len(shape) != 1 or x.shape[-1:] != tuple(shape):
        return NotImplemented
    if any(each is not None and (each.dtype != x.dtype or each.shape != x.shape[-1:]) for each in (weight, bias)):
        return NotImplemented
    return call(ops.layer_norm.default, x, weight, bias, eps, 0.0)


def _copy(call: Record, out: Tensor, x: Any, non_blocking: bool = False) -> Any:
    if not isinstance(x, Tensor) or out.dtype not in FLOAT_TYPES or x.dtype not in FLOAT_TYPES:
        return NotImplemented
    if _may_clobber(out, x) or not _broadcasts(x, out):
        return NotImplemented
    rows = out.unsqueeze(0) if out.dim() == 0 else out
    call(ops.dequantize_into.default, rows, x.expand(rows.shape), FLOAT_TYPES[x.dtype], 0)
    return out


def _cast(call: Record, x: Any, non_blocking: bool = False, **options: Any) -> Any:
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_TYPES or (options.get("dtype") or x.dtype) not in FLOAT_TYPES:
        return NotImplemented
    if (options.get("device") or x.device) != x.device:
        return NotImplemented
    return _copy(call, call(torch.ops.aten.empty_like.default, x, **options), x)


def _embedding(call: Record, weight: Tensor, ids: Tensor, *gradient_options: Any, **more_of_them: Any) -> Any:
    if weight.dtype not in FLOAT_TYPES or weight.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return call(ops.quantized_embedding.default, ids, weight, FLOAT_TYPES[weight.dtype], 0, weight.dtype)


def _has_few_rows(x: Tensor) -> bool:
    rows = x.shape[:-1].numel()
    is_batch = rows <= _BATCH_ROWS if x.dim() == 2 else x.dim() == 3 and x.shape[1] == 1
    return rows <= _FEW_ROWS or (is_batch and (x.is_cpu or x.dtype == torch.bfloat16))


def _linear(call: Record, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.dtype not in FLOAT_TYPES or weight.dtype != x.dtype or weight.dim() != 2 or not weight.is_contiguous():
        return NotImplemented
    if x.shape[-1:] != weight.shape[1:] or not _has_few_rows(x):
        return NotImplemented
    if bias is not None and (bias.dtype != x.dtype or bias.shape != weight.shape[:1]):
        return NotImplemented
    return call(ops.linear.default, x, weight, bias)


def _matmul(call: Record, x: Tensor, other: Tensor) -> Any:
    return _linear(call, x, other.t()) if other.dim() == 2 else NotImplemented


def _addmm(call: Record, bias: Tensor, x: Tensor, other: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return _linear(call, x, other.t(), bias) if other.dim() == 2 and beta == alpha == 1 else NotImplemented


_aten = torch.ops.aten
OVERRIDES: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: partial(_arithmetic, True, False),
    _aten.add.Scalar: partial(_arithmetic, True, False),
    _aten.add_.Tensor: partial(_arithmetic, True, True),
    _aten.mul.Tensor: partial(_arithmetic, False, False),
    _aten.mul.Scalar: partial(_arithmetic, False, False),
    _aten.mul_.Tensor: partial(_arithmetic, False, True),
    _aten.neg.default: partial(_arithmetic, False, False, other=-1),
    **{
        getattr(_aten, kind + suffix).default: partial(_activation, kind, bool(suffix))
        for kind in ("silu", "sigmoid", "relu", "tanh")
        for suffix in ("", "_")
    },
    _aten.gelu.default: _gelu,
    _aten.layer_norm.default: _layer_norm,
    _aten.copy_.default: _copy,
    _aten.clone.default: _cast,
    _aten._to_copy.default: _cast,
    _aten.embedding.default: _embedding,
    _aten.linear.default: _linear,
    _aten.matmul.default: _matmul,
    _aten.mm.default: _matmul,
    _aten.addmm.default: _addmm,
}
