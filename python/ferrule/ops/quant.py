"""Ops on GGUF weights: uint8 `[..., row_bytes]`, or a `PackedWeight`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ferrule.ops._arguments import result_dtype
from ferrule.ops._block_formats import DEQUANTIZERS
from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback
from ferrule.ops._inference import call, call_with_grad, needs_grad, write
from ferrule.ops.packed import GGUF_ORDER, PackedWeight, unwrap
from ferrule.runtime.backends import use_backend
from ferrule.runtime.library import ops
from ferrule.runtime.quant_type import QuantType, QuantTypeLike, row_bytes_of, type_id, width_of
from ferrule.runtime.tracing import Untraced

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

# Bounds the fp32 copy of a weight that a GEMM makes.
_ROW_CHUNK_VALUES = 1 << 24


def dequantize(
    weight: Tensor | PackedWeight, qtype: QuantTypeLike, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The weight's values `[..., K]`, exactly as ggml dequantises them. `dtype` defaults to `out`'s, or float32."""
    stored = unwrap("dequantize", weight, qtype)
    dtype = result_dtype("dequantize", dtype, out)
    if out is not None:
        return write(_dequantize_into, out, *stored)
    return call(_dequantize, *stored, dtype)


def quantize(
    values: Tensor, qtype: QuantTypeLike, *, importance: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """The GGUF bytes `[..., row_bytes]` of `values`, whose rows must be whole blocks.

    `importance`, float32 `[K]`, weighs each column's squared error in the search for the scales.
    """
    wanted = type_id("quantize", qtype)
    if needs_grad(values):
        values = values.detach()
    if importance is not None and needs_grad(importance):
        importance = importance.detach()
    if out is not None:
        return write(_quantize_into, out, values, wanted, importance)
    return _quantize(values, wanted, importance)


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
    x: Tensor,
    weight: Tensor | PackedWeight,
    qtype: QuantTypeLike,
    expert_ids: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`[T, k, N]`: each token times its experts' matrices, from `weight [E, N, row_bytes]` by `expert_ids [T, k]`.

    `x` is `[T, K]`, or `[T, k, K]` with a row for each expert. A negative id gives zeros. One past the last expert
    raises on the CPU, and gives NaN on a GPU. An expert's row of `bias [E, N]` is added to its rounded product.
    """
    arguments = x, *unwrap("quantized_moe", weight, qtype), expert_ids, bias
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
    dtype = result_dtype("quantized_embedding", dtype, out)
    if out is not None:
        return write(_embedding_into, out, ids, *stored)
    return call(_embedding, ids, *stored, dtype)


def _width(weight: Tensor, qtype: int) -> int:
    return width_of(weight.shape[-1] * weight.element_size(), int(qtype))


@fake("dequantize")
def _dequantize_fake(weight: Tensor, qtype: int, layout: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty([*weight.shape[:-1], _width(weight, qtype)], dtype=dtype)


@fake("quantize")
def _quantize_fake(values: Tensor, qtype: int, importance: Tensor | None = None) -> Tensor:
    return values.new_empty([*values.shape[:-1], row_bytes_of(values.shape[-1], int(qtype))], dtype=torch.uint8)


@fake("quantized_matmul")
def _quantized_matmul_fake(x: Tensor, weight: Tensor, qtype: int, layout: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@fake("quantized_moe")
def _quantized_moe_fake(
    x: Tensor, weight: Tensor, qtype: int, layout: int, expert_ids: Tensor, bias: Tensor | None = None
) -> Tensor:
    return x.new_empty([*expert_ids.shape, weight.shape[1]])


@fake("quantized_embedding")
def _quantized_embedding_fake(ids: Tensor, weight: Tensor, qtype: int, layout: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty([*ids.shape, _width(weight, qtype)], dtype=dtype)


def _on_cpu(op: Callable[..., Tensor], tensor: Tensor, *arguments: object) -> Tensor:
    with Untraced(), use_backend("cpu"):
        return op(tensor.cpu(), *arguments).to(tensor.device)


def _in_gguf_order(weight: Tensor, qtype: int, layout: int) -> Tensor:
    return weight if layout == GGUF_ORDER else _on_cpu(ops.pack, weight, qtype, layout, GGUF_ORDER)


def _values_of(weight: Tensor, qtype: int) -> Tensor:
    kind = QuantType(qtype)
    if weight.is_floating_point():
        return weight.float()
    if kind not in DEQUANTIZERS:
        return _on_cpu(ops.dequantize, weight, qtype, GGUF_ORDER, torch.float32)
    values = DEQUANTIZERS[kind](weight.reshape(-1, kind.block_bytes))
    return values.reshape(*weight.shape[:-1], width_of(weight.shape[-1], qtype))


@fallback("dequantize")
def _dequantize_fallback(out: Tensor, weight: Tensor, qtype: int, layout: int) -> None:
    if out.numel() > 0:
        out.copy_(_values_of(_in_gguf_order(weight, qtype, layout), qtype))


@fallback("quantize")
def _quantize_fallback(out: Tensor, values: Tensor, qtype: int, importance: Tensor | None = None) -> None:
    # Exact bytes need exact division, which not every device has.
    out.copy_(_on_cpu(ops.quantize, values, qtype, None if importance is None else importance.cpu()))


@fallback("quantized_matmul")
def _quantized_matmul_fallback(out: Tensor, x: Tensor, weight: Tensor, qtype: int, layout: int) -> None:
    if x.numel() == 0 or out.numel() == 0:
        out.zero_()
        return
    chunk_rows = max(_ROW_CHUNK_VALUES // x.shape[-1], 1)
    values = x.float()
    chunks = _in_gguf_order(weight, qtype, layout).split(chunk_rows)
    for columns, chunk in zip(out.split(chunk_rows, -1), chunks, strict=True):
        columns.copy_(values @ _values_of(chunk, qtype).T)


@fallback("quantized_moe")
def _quantized_moe_fallback(
    out: Tensor, x: Tensor, weight: Tensor, qtype: int, layout: int, expert_ids: Tensor, bias: Tensor | None = None
) -> None:
    outside = expert_ids >= len(weight)
    if expert_ids.device.type == "cpu" and outside.any():
        raise IndexError(f"expert_ids must be below {len(weight)}, got {expert_ids[outside][0].item()}")
    rows = x if x.dim() == 3 else x.unsqueeze(1).expand(-1, expert_ids.shape[1], -1)
    matrices = _in_gguf_order(weight, qtype, layout)
    result = x.new_zeros(out.shape)
    for expert in expert_ids[(expert_ids >= 0) & ~outside].unique().tolist():
        chosen = expert_ids == expert
        product = result[chosen]
        _quantized_matmul_fallback(product, rows[chosen], matrices[expert], qtype, GGUF_ORDER)
        result[chosen] = product if bias is None else (product.float() + bias[expert]).to(x.dtype)
    out.copy_(result.masked_fill(outside.unsqueeze(-1), torch.nan))


@fallback("quantized_embedding")
def _quantized_embedding_fallback(out: Tensor, ids: Tensor, weight: Tensor, qtype: int, layout: int) -> None:
    if out.numel() == 0:
        return
    rows = weight.shape[0]
    outside = (ids < 0) | (ids >= rows)
    if ids.device.type == "cpu" and outside.any():
        raise IndexError(f"ids must be in [0, {rows}), got {ids[outside][0].item()}")
    if rows == 0:
        out.fill_(torch.nan)
        return
    found = _in_gguf_order(weight, qtype, layout).index_select(0, ids.clamp(0, rows - 1).flatten())
    out.copy_(_values_of(found, qtype).view(out.shape).masked_fill(outside.unsqueeze(-1), torch.nan))
