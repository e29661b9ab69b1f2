"""The ops under vLLM's names, with its order of arguments."""

import torch
from torch import Tensor

from ferrule.ops import fp8, mla, norm, quant
from ferrule.ops._arguments import number_of
from ferrule.ops.packed import PackedWeight, unwrap
from ferrule.runtime.quant_type import QuantTypeLike, row_bytes_of, type_id, width_of

_MOE_BLOCK = 4
_CACHE_DTYPES = ("fp8", "fp8_e4m3", "auto", "bfloat16", "float16")


def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
    norm.rms_norm(x, weight, eps, out=out)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    norm.add_rms_norm_(x, residual, weight, eps)


def gemma_rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    norm.rms_norm(x, weight, eps, weight_offset=1.0, out=out)


def fused_add_gemma_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    norm.add_rms_norm_(x, residual, weight, eps, weight_offset=1.0)


def scaled_fp8_quant(
    x: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | float | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`quantize_fp8`, with at least `num_token_padding` rows. The added rows have codes of 0 and new scales of 1."""
    per: fp8.Per = "token" if use_per_token_if_dynamic else "tensor"
    if num_token_padding is not None and (not isinstance(x, Tensor) or x.dim() != 2):
        raise ValueError(
            f"scaled_fp8_quant: x must be a matrix to be padded, got {getattr(x, 'shape', type(x).__name__)}"
        )
    if num_token_padding is None or num_token_padding <= x.shape[0]:
        return fp8.quantize_fp8(x, scale, per=per, scale_ub=scale_ub)

    tokens = x.shape[0]
    q = x.new_zeros((num_token_padding, x.shape[1]), dtype=torch.float8_e4m3fn)
    pads_scales = scale is None and use_per_token_if_dynamic
    scales = (
        x.new_ones((num_token_padding, 1) if pads_scales else (1,), dtype=torch.float32) if scale is None else scale
    )
    fp8.quantize_fp8(x, scale, per=per, scale_ub=scale_ub, out=(q[:tokens], scales[:tokens] if pads_scales else scales))
    return q, scales


def ggml_dequantize(
    weight: Tensor | PackedWeight, quant_type: QuantTypeLike, m: int, n: int, dtype: torch.dtype | None
) -> Tensor:
    """The weight's values as `[m, n]`; only `m * n` must match. A `dtype` of None is float16."""
    data, qtype, _ = unwrap("ggml_dequantize", weight, quant_type)
    stored_bytes = data.numel() * data.element_size()
    if m < 0 or n < 0 or m * n != width_of(stored_bytes, qtype):
        raise ValueError(
            f"ggml_dequantize: m * n must be the weight's {width_of(stored_bytes, qtype)} values, got {m} * {n}"
        )
    row_bytes = data.shape[-1] * data.element_size() if data.dim() else 0
    if row_bytes_of(width_of(row_bytes, qtype), qtype) != row_bytes:  # Blocks straddle its rows.
        weight = data.reshape(-1)
    return quant.dequantize(weight, qtype, torch.float16 if dtype is None else dtype).view(m, n)


def _multiply(op: str, weight: Tensor | PackedWeight, x: Tensor, quant_type: QuantTypeLike, row_count: int) -> Tensor:
    data, qtype, _ = unwrap(op, weight, quant_type)
    if data.dim() == 2 and data.shape[0] != row_count:
        raise ValueError(f"{op}: row_count must be the weight's {data.shape[0]} rows, got {row_count}")
    return quant.quantized_matmul(x, weight, qtype)


def ggml_mul_mat_vec_a8(weight: Tensor | PackedWeight, x: Tensor, quant_type: QuantTypeLike, row_count: int) -> Tensor:
    return _multiply("ggml_mul_mat_vec_a8", weight, x, quant_type, row_count)


def ggml_mul_mat_a8(weight: Tensor | PackedWeight, x: Tensor, quant_type: QuantTypeLike, row_count: int) -> Tensor:
    return _multiply("ggml_mul_mat_a8", weight, x, quant_type, row_count)


def _multiply_experts(
    op: str,
    x: Tensor,
    weight: Tensor | PackedWeight,
    ids: Tensor,
    top_k: int,
    quant_type: QuantTypeLike,
    row_count: int,
    tokens: int,
) -> Tensor:
    data, qtype, _ = unwrap(op, weight, quant_type)
    if data.dim() == 3 and data.shape[1] != row_count:
        raise ValueError(f"{op}: row_count must be an expert's {data.shape[1]} rows, got {row_count}")
    if top_k < 0 or tokens < 0 or ids.numel() != tokens * top_k:
        raise ValueError(f"{op}: tokens * top_k must be the {ids.numel()} ids, got {tokens} * {top_k}")
    return quant.quantized_moe(x, weight, qtype, ids.reshape(tokens, top_k)).view(tokens * top_k, row_count)


def ggml_moe_a8_vec(
    x: Tensor,
    weight: Tensor | PackedWeight,
    topk_ids: Tensor,
    top_k: int,
    quant_type: QuantTypeLike,
    row_count: int,
    tokens: int,
) -> Tensor:
    """`quantized_moe` as `[tokens * top_k, row_count]`. Only the number of ids must match, and not their shape."""
    return _multiply_experts("ggml_moe_a8_vec", x, weight, topk_ids, top_k, quant_type, row_count, tokens)


def ggml_moe_get_block_size(quant_type: QuantTypeLike) -> int:
    """The block size for vLLM's `moe_align_block_size`, whose results `ggml_moe_a8` takes."""
    type_id("ggml_moe_get_block_size", quant_type)
    return _MOE_BLOCK


def ggml_moe_a8(
    x: Tensor,
    weight: Tensor | PackedWeight,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    quant_type: QuantTypeLike,
    row_count: int,
    top_k: int,
    tokens: int,
) -> Tensor:
    """As `ggml_moe_a8_vec`, from pairs that are sorted into padded blocks with an expert each."""
    pairs = max(tokens * top_k, 0)
    if sorted_token_ids.dim() != 1 or expert_ids.dim() != 1 or num_tokens_post_padded.numel() != 1:
        shapes = [list(part.shape) for part in (sorted_token_ids, expert_ids, num_tokens_post_padded)]
        raise ValueError(f"ggml_moe_a8: the ids must be vectors and their count one number, got shapes {shapes}")
    # The lists are as long as the worst case needs, so their lengths give the block size.
    block = max(-(-len(sorted_token_ids) // max(len(expert_ids), 1)), 1)
    if len(expert_ids) == -(-len(sorted_token_ids) // _MOE_BLOCK):
        block = _MOE_BLOCK
    slots = torch.arange(len(sorted_token_ids) if len(expert_ids) else 0, device=expert_ids.device)
    listed = sorted_token_ids[: len(slots)].long()
    is_pair = (slots < num_tokens_post_padded.reshape(1)) & (listed >= 0) & (listed < pairs)
    ids = expert_ids.new_full((pairs + 1,), -1).scatter(
        0, torch.where(is_pair, listed, pairs), expert_ids[slots // block]
    )
    return _multiply_experts("ggml_moe_a8", x, weight, ids[:pairs], top_k, quant_type, row_count, tokens)


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Tensor | None
) -> None:
    """An FP8 cache may come as bytes, and other caches ignore `scale`. Tokens past the slots are padding."""
    is_fp8 = number_of("concat_and_cache_mla", "kv_cache_dtype", kv_cache_dtype, _CACHE_DTYPES) < 2
    if is_fp8 and kv_cache.dtype == torch.uint8:
        kv_cache = kv_cache.view(torch.float8_e4m3fn)
    tokens = len(slot_mapping)
    mla.mla_write_cache(kv_c[:tokens], k_pe[:tokens], kv_cache, slot_mapping, cache_scale=scale if is_fp8 else None)


def merge_attn_states(
    out: Tensor,
    prefix_out: Tensor,
    prefix_lse: Tensor,
    suffix_out: Tensor,
    suffix_lse: Tensor,
    out_lse: Tensor | None = None,
) -> None:
    """Each lse is `[H, T]`."""
    lse = torch.empty_like(prefix_lse) if out_lse is None else out_lse
    mla.merge_attention(prefix_out, prefix_lse.t(), suffix_out, suffix_lse.t(), out=(out, lse.t()))
