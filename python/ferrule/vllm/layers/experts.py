"""Routed experts: the part that GGUF and float weights share, and vLLM's float experts on the CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from ferrule.ops.elementwise import activation, glu
from ferrule.ops.moe import moe_combine
from ferrule.ops.packed import PackedWeight
from ferrule.ops.quant import quantized_moe
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.vllm.hooks import replace
from ferrule.vllm.layers.replacement import say_why

_GPT_OSS = "swigluoai"
_GLU_OPTIONS: dict[str, dict[str, Any]] = {
    **{kind: {"kind": kind} for kind in ("silu", "gelu", "gelu_tanh")},
    _GPT_OSS: {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0},
}
_UNGATED = {f"{kind}_no_mul": kind for kind in ("silu", "gelu", "gelu_tanh", "relu2")}


class Stack(NamedTuple):
    """One matrix of every expert."""

    weight: Tensor | PackedWeight
    qtype: int
    bias: Tensor | None

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        return quantized_moe(x, self.weight, self.qtype, ids, bias=self.bias)


def unsupported_reason(layer: Any) -> str | None:
    name = layer.activation.value
    if name not in _GLU_OPTIONS and name not in _UNGATED:
        return f"the activation is {name}"
    options = _GLU_OPTIONS.get(name, {})
    given = {"limit": layer.swiglu_limit, "alpha": layer.swiglu_alpha, "up_offset": layer.swiglu_beta}
    if any(value not in (None, options.get(key)) for key, value in given.items()):
        return "the activation has a limit, an alpha or a beta of its own"
    return None


def gate_and_up(layer: Any, both: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Without a gate, there is only the second."""
    if layer.activation.value in _UNGATED:
        return (both,)
    return both.unflatten(dim, (-1, 2)).unbind(dim + 1) if layer.activation.value == _GPT_OSS else both.chunk(2, dim)


def run_experts(layer: Any, stacks: Sequence[Stack], x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """`stacks` has the gate and the up projection, together or apart, and then the down projection."""
    if layer.expert_map is not None:
        # Another rank's expert becomes -1, which gives zeros. A padded token may have that id already.
        ids = layer.expert_map[ids].masked_fill(ids < 0, -1)
    if layer.apply_router_weight_on_input:
        x, weights = (x[:, None] * weights[..., None]).to(x.dtype), weights.new_ones(weights.shape)
    *firsts, down = stacks
    inner: Sequence[Tensor] = [stack(x, ids) for stack in firsts]
    if (name := layer.activation.value) in _UNGATED:
        hidden = activation(inner[0], _UNGATED[name])
    else:
        gate, up = inner if len(inner) == 2 else gate_and_up(layer, inner[0], 2)
        hidden = glu(gate, up, **_GLU_OPTIONS[name])
    return moe_combine(down(hidden, ids), weights)


class FerruleFloatExperts(UnquantizedFusedMoEMethod):
    _is_ours = False
    _refusal: NotImplementedError | None = None

    def __init__(self, *arguments: Any, **named: Any) -> None:
        try:
            super().__init__(*arguments, **named)
        except NotImplementedError as error:  # Its kernels take only some sizes, and are not batch-invariant.
            self._refusal, self.unquantized_backend = error, UnquantizedMoeBackend.CPU

    def process_weights_after_loading(self, layer: Any) -> None:
        reason = "they have LoRA adapters" if self.moe.is_lora_enabled else unsupported_reason(layer)
        self._is_ours = reason is None
        if reason is not None:
            if self._refusal is not None:
                raise self._refusal
            say_why("experts", reason)
            super().process_weights_after_loading(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        if not self._is_ours:
            return super().apply(layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input)
        qtype = FLOAT_TYPES[layer.w2_weight.dtype]
        stacks = [
            Stack(layer.w13_weight, qtype, getattr(layer, "w13_bias", None)),
            Stack(layer.w2_weight, qtype, getattr(layer, "w2_bias", None)),
        ]
        return run_experts(layer, stacks, x, topk_weights, topk_ids)


def install(part: str) -> None:
    replace(FerruleFloatExperts, "process_weights_after_loading", "apply")
