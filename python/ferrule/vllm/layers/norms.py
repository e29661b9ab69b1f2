"""vLLM's RMSNorm layers."""

from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated

from ferrule.ops.norm import add_rms_norm, gated_rms_norm, rms_norm
from ferrule.vllm.layers.replacement import Replacement, unsupported_input

Normed = Tensor | tuple[Tensor, Tensor]


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, offset: float) -> Normed:
    if residual is None:
        return rms_norm(x, weight, eps, weight_offset=offset)
    return add_rms_norm(x, residual, weight, eps, weight_offset=offset)


class FerruleRMSNorm(Replacement, RMSNorm):
    def unsupported_reason(self, x: Tensor, residual: Tensor | None = None) -> str | None:
        if self.variance_size_override is not None:
            return "the variance is over a part of the row"
        return unsupported_input(x, residual)

    def run(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        return _norm(x, residual, self.weight.data if self.has_weight else None, self.variance_epsilon, 0.0)


class FerruleGemmaRMSNorm(Replacement, GemmaRMSNorm):
    def unsupported_reason(self, x: Tensor, residual: Tensor | None = None) -> str | None:
        return unsupported_input(x, residual)

    def run(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        return _norm(x, residual, self.weight.data, self.variance_epsilon, 1.0)


class FerruleRMSNormGated(Replacement, RMSNormGated):
    def unsupported_reason(self, x: Tensor, z: Tensor | None = None) -> str | None:
        if self.activation not in ("silu", "swish", "sigmoid"):
            return f"the activation is {self.activation}"
        return unsupported_input(x, z)

    def run(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return gated_rms_norm(
            x,
            z,
            self.weight.data,
            self.eps,
            activation="sigmoid" if self.activation == "sigmoid" else "silu",
            norm_before_gate=self.norm_before_gate,
            group_size=self.group_size,
        )


_CLASSES: dict[str, type[Replacement]] = {
    "rms_norm": FerruleRMSNorm,
    "gemma_rms_norm": FerruleGemmaRMSNorm,
    "gated_rms_norm": FerruleRMSNormGated,
}


def install(part: str) -> None:
    _CLASSES[part].install()
