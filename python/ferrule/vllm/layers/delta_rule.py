"""The convolution and the delta rule of a batch, as Gated DeltaNet and KDA share them."""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ferrule.ops.deltanet import MAX_CONV_WIDTH, MAX_KEY_SIZE, causal_conv1d, gated_delta_rule
from ferrule.vllm.hooks import MissingHookError, replace
from ferrule.vllm.layers.replacement import missing_kernels, say_why

_CHECKPOINT_HOOKS = {"get_prefill_checkpoint_alignment", "get_cache_checkpoint_alignment"}


class DeltaRule:
    """Comes before vLLM's layer among a class's bases."""

    prefix: str
    conv1d: Any
    kv_cache: Any

    def take_over(self, part: str, key_size: int, key_heads: int, reason: str | None = None) -> None:
        """Sets `is_ours`, which stays false if there is a reason against it."""
        if key_size > MAX_KEY_SIZE or self.conv1d.weight.shape[-1] > MAX_CONV_WIDTH:
            reason = "the keys or the convolution are too wide"
        reason = reason or missing_kernels(current_platform.device_type)
        self.is_ours, self._keys = reason is None, (key_heads, key_size)
        if reason is not None:
            say_why(part, reason)
            return
        self.conv1d._cpu_skip_gemm_dispatch = True  # It would repack the weight for vLLM's kernel.
        for name in _CHECKPOINT_HOOKS:  # The ops give no state from within a prompt.
            setattr(self, name, type(None))

    def mix(self, qkv: Tensor, g: Tensor, beta: Tensor, out: Tensor, **gate: Tensor) -> None:
        """`gate` has the delta rule's `a_log` and `dt_bias`, if it is to apply them."""
        by_layer = get_forward_context().attn_metadata
        batch = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if batch is None:  # vLLM is measuring its memory.
            return
        *inputs, out = (each[: batch.num_actual_tokens] for each in (qkv, g, beta, out))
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
            self._mix(inputs, plain, gate, out)
        elif batch.num_prefills + batch.num_decodes == 0:
            self._mix(inputs, drafted, gate, out)
        else:
            for tokens, sequences in ((batch.non_spec_token_indx, plain), (batch.spec_token_indx, drafted)):
                some = [each.index_select(0, tokens) for each in inputs]
                out.index_copy_(0, tokens, self._mix(some, sequences, gate))

    def _mix(
        self, inputs: list[Tensor], sequences: dict[str, Any], gate: dict[str, Any], out: Tensor | None = None
    ) -> Tensor:
        qkv, g, beta = inputs
        window, memory = self.kv_cache
        mixed = causal_conv1d(
            qkv,
            self.conv1d.weight[:, 0],
            window if is_conv_state_dim_first() else window.mT,
            bias=self.conv1d.bias,
            pad_slot=NULL_BLOCK_ID,
            **sequences,
        )
        key_width = self._keys[0] * self._keys[1]
        q, k, v = mixed.split([key_width, key_width, mixed.shape[1] - 2 * key_width], 1)
        q, k, v = q.unflatten(1, self._keys), k.unflatten(1, self._keys), v.unflatten(1, (beta.shape[1], -1))
        return gated_delta_rule(q, k, v, g, beta, memory, pad_slot=NULL_BLOCK_ID, out=out, **gate, **sequences)

    @classmethod
    def install(cls, core: str) -> None:
        hooks = {name for name in dir(cls) if name.startswith("get_") and "checkpoint" in name}
        if unknown := hooks - _CHECKPOINT_HOOKS:
            raise MissingHookError(f"vLLM asks for states within a prompt through {min(unknown)}")
        replace(cls, core)
