"""The ops under vLLM's names, with its order of arguments."""

import torch
from torch import Tensor

from ferrule import fp8, norm, quant
from ferrule.packed import PackedWeight, unwrap
from ferrule.quant_type import QuantTypeLike, row_bytes_of, width_of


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
