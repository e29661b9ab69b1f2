"""Ops on GGUF weights: uint8 `[..., row_bytes]`, or a `PackedWeight`."""

import torch
from torch import Tensor

from ferrule.ops._inference import call, call_with_grad, needs_grad, write
from ferrule.ops.packed import PackedWeight, unwrap
from ferrule.runtime.library import ops
from ferrule.runtime.quant_type import QuantTypeLike, type_id

_dequantize = ops.dequantize.default
_dequantize_into = ops.dequantize_into.default
_quantize = ops.quantize.default
_quantize_into = ops.quantize_into.default
_matmul = ops.quantized_matmul.default
_matmul_into = ops.quantized_matmul_into.default
_moe = ops.quantized_moe.default
_moe_into = ops.quantized_moe_into.default
_embedding = ops.quantized_embedding.default
_embedding_into = ops.quantized_embedding_into.default


def _result_dtype(op: str, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if dtype is None:
        return torch.float32
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"{op}: dtype must be float32, float16 or bfloat16, got {dtype}")
    if isinstance(out, Tensor) and out.dtype != dtype:
        raise TypeError(f"{op}: out must have the dtype that was asked for, {dtype}, got {out.dtype}")
    return dtype


def dequantize(
    weight: Tensor | PackedWeight, qtype: QuantTypeLike, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The weight's values `[..., K]`, exactly as ggml decodes them. `dtype` defaults to `out`'s, or float32."""
    stored = unwrap("dequantize", weight, qtype)
    dtype = _result_dtype("dequantize", dtype, out)
    if out is not None:
        return write(_dequantize_into, out, *stored)
    return call(_dequantize, *stored, dtype)


def quantize(values: Tensor, qtype: QuantTypeLike, *, out: Tensor | None = None) -> Tensor:
    """The GGUF bytes `[..., row_bytes]` of `values`, whose rows must be whole blocks."""
    wanted = type_id("quantize", qtype)
    if needs_grad(values):
        values = values.detach()
    return _quantize(values, wanted) if out is None else write(_quantize_into, out, values, wanted)


def quantized_matmul(
    x: Tensor, weight: Tensor | PackedWeight, qtype: QuantTypeLike, *, out: Tensor | None = None
) -> Tensor:
    """`x @ dequantize(weight).T` in `x`'s dtype. A kernel may round `x` to int8 or bf16."""
    data, wanted, layout = unwrap("quantized_matmul", weight, qtype)
    if out is not None:
        return write(_matmul_into, out, x, data, wanted, layout)
    if needs_grad(x, data):
        return call_with_grad(_matmul, x, data, wanted, layout)
    return _matmul(x, data, wanted, layout)


def quantized_moe(
    x: Tensor, weight: Tensor | PackedWeight, qtype: QuantTypeLike, expert_ids: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`[T, k, N]`: each token times its experts' matrices, from `weight [E, N, row_bytes]` by `expert_ids [T, k]`.

    `x` is `[T, K]`, or `[T, k, K]` with a row for each expert. A negative id gives zeros. One past the last expert
    raises on the CPU, and gives NaN on a GPU.
    """
    arguments = x, *unwrap("quantized_moe", weight, qtype), expert_ids
    if out is not None:
        return write(_moe_into, out, *arguments)
    return call(_moe, *arguments)


def quantized_embedding(
    ids: Tensor,
    weight: Tensor | PackedWeight,
    qtype: QuantTypeLike,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`dequantize(weight, qtype, dtype)[ids]`. An id outside the table raises on the CPU, and gives NaN on a GPU."""
    stored = unwrap("quantized_embedding", weight, qtype)
    dtype = _result_dtype("quantized_embedding", dtype, out)
    if out is not None:
        return write(_embedding_into, out, ids, *stored)
    return call(_embedding, ids, *stored, dtype)
