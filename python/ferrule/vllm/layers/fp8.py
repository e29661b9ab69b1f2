"""vLLM's quantisation of activations, and of the queries of latent decode."""

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import _DecodeConcatQuantFP8
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

from ferrule.compat import scaled_fp8_quant
from ferrule.ops.fp8 import concat_quantize_fp8, quantize_fp8
from ferrule.vllm.layers.replacement import Replacement, unsupported_input


class FerruleQuantFP8(Replacement, QuantFP8):
    def unsupported_reason(
        self, x: Tensor, scale: Tensor | None = None, scale_ub: Tensor | None = None, use_triton: bool = False
    ) -> str | None:
        if (scale is not None) != self.static:
            return "a scale is given for dynamic quantisation, or none for static"
        if scale is not None:
            if scale.numel() != 1 or scale.dim() > 1:
                return "the given scale is not one for the whole tensor"
        elif self.is_group_quant:
            if self.use_ue8m0 or self.tma_aligned_scales:
                return "the scales are in DeepGEMM's form"
            if x.shape[-1] % self.group_size != 0:
                return "the rows are not whole groups"
        return "the input is no matrix" if x.dim() != 2 and self.num_token_padding else unsupported_input(x)

    def run(
        self, x: Tensor, scale: Tensor | None = None, scale_ub: Tensor | None = None, use_triton: bool = False
    ) -> tuple[Tensor, Tensor]:
        if scale is not None or not self.is_group_quant:
            return scaled_fp8_quant(x, scale, self.num_token_padding, scale_ub, self.use_per_token_if_dynamic)
        codes, scales = quantize_fp8(x, per="group", group_size=self.group_size)
        return codes, scales.mT.contiguous().mT if self.column_major_scales else scales


class FerruleConcatQuantFP8(Replacement, _DecodeConcatQuantFP8):
    def unsupported_reason(
        self, decode_ql_nope: Tensor, decode_q_pe: Tensor, scale: Tensor, scale_ub: Tensor | None = None
    ) -> str | None:
        return unsupported_input(decode_ql_nope)

    def run(self, decode_ql_nope: Tensor, decode_q_pe: Tensor, scale: Tensor, scale_ub: Tensor | None = None) -> Tensor:
        return concat_quantize_fp8(decode_ql_nope, decode_q_pe, scale)


def install(part: str) -> None:
    (FerruleQuantFP8 if part == "quant_fp8" else FerruleConcatQuantFP8).install()
