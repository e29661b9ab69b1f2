"""The Gated DeltaNet layer of Qwen3.5 and Qwen3-Next, between its projections."""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ferrule.ops.deltanet import MAX_CONV_WIDTH, MAX_KEY_SIZE, causal_conv1d, gated_delta_rule
from ferrule.vllm.layers.replacement import missing_kernels, replace, say_why


class FerruleDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        reason = self._unsupported_reason()
        self._is_ours = reason is None
        if reason is not None:
            say_why("deltanet", reason)
            return
        # On any device this form projects, and calls `_forward_core` through an op at which vLLM splits its graphs.
        self._forward_method = self.forward_cuda
        self.enable_fused_gdn_spec_decode = False
        self._checkpoint_alignment = None  # The ops give no state from within a prompt.
        self.conv1d._cpu_skip_gemm_dispatch = True  # It would repack the weight for vLLM's kernel.

    def _unsupported_reason(self) -> str | None:
        if reason := missing_kernels(current_platform.device_type):
            return reason
        if self.head_k_dim > MAX_KEY_SIZE or self.conv_kernel_size > MAX_CONV_WIDTH:
            return "the keys or the convolution are too wide"
        return None if self.activation in ("silu", "swish") else f"the activation is {self.activation}"

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self._is_ours:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        by_layer = get_forward_context().attn_metadata
        batch = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if batch is None:  # vLLM is measuring its memory.
            return
        *inputs, out = (each[: batch.num_actual_tokens] for each in (mixed_qkv, b, a, core_attn_out))
        plain = {
            "cu_seqlens": batch.non_spec_query_start_loc,
            "slots": batch.non_spec_state_indices_tensor,
            "has_initial_state": batch.has_initial_state,
        }
        drafted = {
            "cu_seqlens": batch.spec_query_start_loc,
            "slots": batch.spec_state_indices_tensor,
            "num_accepted": batch.num_accepted_tokens,
        }
        if batch.spec_sequence_masks is None:
            self._mix(inputs, plain, out)
        elif batch.num_prefills + batch.num_decodes == 0:
            self._mix(inputs, drafted, out)
        else:
            for tokens, sequences in ((batch.non_spec_token_indx, plain), (batch.spec_token_indx, drafted)):
                out.index_copy_(0, tokens, self._mix([each.index_select(0, tokens) for each in inputs], sequences))

    def _mix(self, inputs: list[Tensor], sequences: dict[str, Any], out: Tensor | None = None) -> Tensor:
        qkv, b, a = inputs
        window, memory = self.kv_cache
        mixed = causal_conv1d(
            qkv,
            self.conv1d.weight[:, 0],
            window if is_conv_state_dim_first() else window.mT,
            bias=self.conv1d.bias,
            pad_slot=NULL_BLOCK_ID,
            **sequences,
        )
        q, k, v = mixed.split([self.key_dim // self.tp_size] * 2 + [self.value_dim // self.tp_size], 1)
        return gated_delta_rule(
            q.unflatten(1, (-1, self.head_k_dim)),
            k.unflatten(1, (-1, self.head_k_dim)),
            v.unflatten(1, (-1, self.head_v_dim)),
            a,
            b,
            memory,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            pad_slot=NULL_BLOCK_ID,
            out=out,
            **sequences,
        )


def install(part: str) -> None:
    replace(QwenGatedDeltaNetAttention, FerruleDeltaNet)
