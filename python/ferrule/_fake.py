"""The shapes of the ops' results, for tracing. Arguments are checked when an op runs."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from ferrule.ops.fp8 import PERS
from ferrule.runtime.quant_type import row_bytes_of, width_of

_OPS_WITH_NO_RESULT = (
    "rms_norm_into",
    "add_rms_norm_into",
    "add_rms_norm_",
    "gated_rms_norm_into",
    "quantize_fp8_into",
    "rms_norm_fp8_into",
    "add_rms_norm_fp8_into",
    "concat_quantize_fp8_into",
    "dequantize_into",
    "quantize_into",
    "quantized_matmul_into",
    "quantized_moe_into",
    "quantized_embedding_into",
    "linear_into",
    "rope_into",
    "rope_write_cache_into",
    "attention_into",
    "swiglu_into",
    "geglu_into",
    "sigmoid_glu_into",
    "multiply_add_into",
    "moe_route_into",
    "moe_combine_into",
    "mla_write_cache",
    "mla_gather_cache_into",
    "mla_plan_into",
    "mla_decode_into",
    "mla_prefill_into",
    "merge_attention_into",
    "causal_conv1d_into",
    "gated_delta_rule_into",
)

for _name in _OPS_WITH_NO_RESULT:
    register_fake(f"ferrule::{_name}", lambda *arguments: None)


def _width(weight: Tensor, qtype: int) -> int:
    return width_of(weight.shape[-1] * weight.element_size(), int(qtype))


@register_fake("ferrule::rms_norm")
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return x.new_empty(x.shape)


@register_fake("ferrule::add_rms_norm")
def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@register_fake("ferrule::gated_rms_norm")
@register_fake("ferrule::attention")
@register_fake("ferrule::swiglu")
@register_fake("ferrule::geglu")
@register_fake("ferrule::sigmoid_glu")
@register_fake("ferrule::multiply_add")
def _like_first(x: Tensor, *options: Any) -> Tensor:
    return x.new_empty(x.shape)


@register_fake("ferrule::quantize_fp8")
@register_fake("ferrule::rms_norm_fp8")
@register_fake("ferrule::add_rms_norm_fp8_")
def _fp8(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    scale, per, group_size, _, _ = arguments[-5:]
    if scale is not None:
        shape = [0]
    elif PERS[per] == "tensor":
        shape = [1]
    else:
        shape = [*x.shape[:-1], x.shape[-1] // group_size if PERS[per] == "group" and group_size > 0 else 1]
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(shape, dtype=torch.float32)


@register_fake("ferrule::concat_quantize_fp8")
def _concat_quantize_fp8(q_nope: Tensor, q_rope: Tensor, scale: Tensor) -> Tensor:
    return q_nope.new_empty([*q_nope.shape[:-1], q_nope.shape[-1] + q_rope.shape[-1]], dtype=torch.float8_e4m3fn)


@register_fake("ferrule::dequantize")
def _dequantize(weight: Tensor, qtype: int, layout: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty([*weight.shape[:-1], _width(weight, qtype)], dtype=dtype)


@register_fake("ferrule::quantize")
def _quantize(values: Tensor, qtype: int) -> Tensor:
    return values.new_empty([*values.shape[:-1], row_bytes_of(values.shape[-1], int(qtype))], dtype=torch.uint8)


@register_fake("ferrule::quantized_matmul")
def _quantized_matmul(x: Tensor, weight: Tensor, qtype: int, layout: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@register_fake("ferrule::quantized_moe")
def _quantized_moe(x: Tensor, weight: Tensor, qtype: int, layout: int, expert_ids: Tensor) -> Tensor:
    return x.new_empty([*expert_ids.shape, weight.shape[1]])


@register_fake("ferrule::quantized_embedding")
def _quantized_embedding(ids: Tensor, weight: Tensor, qtype: int, layout: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty([*ids.shape, _width(weight, qtype)], dtype=dtype)


@register_fake("ferrule::pack")
def _pack(weight: Tensor, qtype: int, layout: int, to_layout: int) -> Tensor:
    return weight.new_empty(weight.shape)


@register_fake("ferrule::linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@register_fake("ferrule::rope")
def _rope(q: Tensor, k: Tensor, *angles: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


@register_fake("ferrule::rope_write_cache")
def _rope_write_cache(key_cache: Tensor, value_cache: Tensor, q: Tensor, *others: Tensor) -> Tensor:
    return q.new_empty(q.shape)


@register_fake("ferrule::moe_route")
def _moe_route(logits: Tensor, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    shape = [*logits.shape[:-1], top_k]
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


@register_fake("ferrule::moe_combine")
def _moe_combine(results: Tensor, weights: Tensor) -> Tensor:
    return results.new_empty([*results.shape[:-2], results.shape[-1]])


@register_fake("ferrule::mla_gather_cache")
def _mla_gather_cache(
    cache: Tensor, table: Tensor, lengths: Tensor, scale: Tensor | None, total: int, dtype: torch.dtype
) -> Tensor:
    return cache.new_empty([total, cache.shape[-1]], dtype=dtype)


@register_fake("ferrule::mla_plan")
def _mla_plan(lengths: Tensor) -> Tensor:
    return lengths.new_empty([lengths.shape[-1] + 2], dtype=torch.int64)


def _attended(q: Tensor, width: int) -> tuple[Tensor, Tensor]:
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    return q.new_empty([*q.shape[:-1], width], dtype=dtype), q.new_empty(q.shape[:-1], dtype=torch.float32)


register_fake("ferrule::mla_decode", lambda q, *others: _attended(q, others[-1]))
register_fake("ferrule::mla_prefill", lambda q, k, v, *others: _attended(q, v.shape[-1]))
register_fake("ferrule::merge_attention", lambda out, *others: _attended(out, out.shape[-1]))
register_fake("ferrule::causal_conv1d", lambda state, x, *others: x.new_empty([x.shape[0], state.shape[1]]))
register_fake("ferrule::gated_delta_rule", lambda state, q, k, v, *others: v.new_empty(v.shape))
