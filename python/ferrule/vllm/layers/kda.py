"""The KDA layer of Kimi Linear, between its projections."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform

from ferrule.ops.norm import gated_rms_norm
from ferrule.vllm.layers.delta_rule import DeltaRule


class FerruleKDA(DeltaRule, KimiGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.take_over("kda", self.head_dim, self.local_num_heads)

    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        if not self.is_ours:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
            return
        out, dt_bias = core_attn_out[0], self.dt_bias.view(-1, self.head_dim)
        if self.gate_lower_bound is None:
            self.mix(mixed_qkv, g1[0], beta[0], out, a_log=self.A_log, dt_bias=dt_bias)
        else:
            decays = self.gate_lower_bound * (self.A_log.exp()[:, None] * (g1[0] + dt_bias)).sigmoid()
            self.mix(mixed_qkv, decays, beta[0].float().sigmoid(), out)
        gated_rms_norm(out, g2, self.o_norm.weight, self.o_norm.eps, activation="sigmoid", out=out)


def install(part: str) -> None:
    FerruleKDA.install("_forward")
    if current_platform.is_cpu():
        # By name, so that only a process with this model imports it.
        ModelRegistry.register_model("KimiLinearForCausalLM", "ferrule.vllm.layers.kimi_linear:KimiLinearForCausalLM")
