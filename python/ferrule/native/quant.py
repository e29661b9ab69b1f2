from collections.abc import Callable

import torch
from torch import Tensor

from ferrule.native.blocks import DECODERS
from ferrule.native.fallback import fallback
from ferrule.ops.packed import GGUF_ORDER
from ferrule.runtime.backends import Untraced, use_backend
from ferrule.runtime.library import ops
from ferrule.runtime.quant_type import QuantType, width_of

_WEIGHT = "Tensor weight, int qtype, int layout"
# Bounds the fp32 copy of a weight that a product makes.
_BAND_VALUES = 1 << 24


def _on_cpu(op: Callable[..., Tensor], tensor: Tensor, *arguments: object) -> Tensor:
    with Untraced(), use_backend("cpu"):
        return op(tensor.cpu(), *arguments).to(tensor.device)


def _in_gguf_order(weight: Tensor, qtype: int, layout: int) -> Tensor:
    return weight if layout == GGUF_ORDER else _on_cpu(ops.pack, weight, qtype, layout, GGUF_ORDER)


def _decode(weight: Tensor, qtype: int) -> Tensor:
    kind = QuantType(qtype)
    if weight.is_floating_point():
        return weight.float()
    if kind not in DECODERS:
        return _on_cpu(ops.dequantize, weight, qtype, GGUF_ORDER, torch.float32)
    values = DECODERS[kind](weight.reshape(-1, kind.block_bytes))
    return values.reshape(*weight.shape[:-1], width_of(weight.shape[-1], qtype))


@fallback("dequantize", f"Tensor(a!) out, {_WEIGHT}")
def dequantize(out: Tensor, weight: Tensor, qtype: int, layout: int) -> None:
    if out.numel() > 0:
        out.copy_(_decode(_in_gguf_order(weight, qtype, layout), qtype))


@fallback("quantize", "Tensor(a!) out, Tensor values, int qtype")
def quantize(out: Tensor, values: Tensor, qtype: int) -> None:
    # Exact bytes need exact division, which not every device has.
    out.copy_(_on_cpu(ops.quantize, values, qtype))


@fallback("quantized_matmul", f"Tensor(a!) out, Tensor x, {_WEIGHT}")
def quantized_matmul(out: Tensor, x: Tensor, weight: Tensor, qtype: int, layout: int) -> None:
    if x.numel() == 0 or out.numel() == 0:
        out.zero_()
        return
    band_rows = max(_BAND_VALUES // x.shape[-1], 1)
    values = x.float()
    bands = _in_gguf_order(weight, qtype, layout).split(band_rows)
    for columns, band in zip(out.split(band_rows, -1), bands, strict=True):
        columns.copy_(values @ _decode(band, qtype).T)


@fallback("quantized_moe", f"Tensor(a!) out, Tensor x, {_WEIGHT}, Tensor expert_ids")
def quantized_moe(out: Tensor, x: Tensor, weight: Tensor, qtype: int, layout: int, expert_ids: Tensor) -> None:
    outside = expert_ids >= len(weight)
    if expert_ids.device.type == "cpu" and outside.any():
        raise IndexError(f"expert_ids must be below {len(weight)}, got {expert_ids[outside][0].item()}")
    rows = x if x.dim() == 3 else x.unsqueeze(1).expand(-1, expert_ids.shape[1], -1)
    matrices = _in_gguf_order(weight, qtype, layout)
    result = x.new_zeros(out.shape)
    for expert in expert_ids[(expert_ids >= 0) & ~outside].unique().tolist():
        chosen = expert_ids == expert
        product = result[chosen]
        quantized_matmul(product, rows[chosen], matrices[expert], qtype, GGUF_ORDER)
        result[chosen] = product
    out.copy_(result.masked_fill(outside.unsqueeze(-1), torch.nan))


@fallback("quantized_embedding", f"Tensor(a!) out, Tensor ids, {_WEIGHT}")
def quantized_embedding(out: Tensor, ids: Tensor, weight: Tensor, qtype: int, layout: int) -> None:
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
    out.copy_(_decode(found, qtype).view(out.shape).masked_fill(outside.unsqueeze(-1), torch.nan))


@fallback("pack", "Tensor(a!) out, Tensor weight")
def pack(out: Tensor, weight: Tensor) -> None:
    out.copy_(weight)
