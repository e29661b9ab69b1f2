"""The Gated DeltaNet layer of Qwen3.5 and Qwen3-Next, between its projections."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from ferrule.vllm.hooks import check_uses
from ferrule.vllm.layers.delta_rule import DeltaRule


class FerruleDeltaNet(DeltaRule, QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        reason = None if self.activation in ("silu", "swish") else f"the activation is {self.activation}"
        self.take_over("deltanet", self.head_k_dim, self.num_k_heads // self.tp_size, reason)
        if self.is_ours:
            # On any device this form projects, and calls `_forward_core` through an op at which vLLM splits its graphs.
            self._forward_method = self.forward_cuda
            self.enable_fused_gdn_spec_decode = False
            self._checkpoint_alignment = None

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if self.is_ours:
            self.mix(mixed_qkv, a, b, core_attn_out, a_log=self.A_log, dt_bias=self.dt_bias)
        else:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)


def install(part: str) -> None:
    check_uses(QwenGatedDeltaNetAttention.__init__, "_forward_method", "enable_fused_gdn_spec_decode")
    FerruleDeltaNet.install("_forward_core")
