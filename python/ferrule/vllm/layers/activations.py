"""vLLM's gated activations, for which it has no kernel on the CPU."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from ferrule.ops.elementwise import glu
from ferrule.vllm.hooks import replace
from ferrule.vllm.layers.replacement import Replacement, unsupported_input


class _Gated(Replacement):
    kind: Any

    def unsupported_reason(self, x: Tensor) -> str | None:
        return unsupported_input(x)

    def run(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return glu(gate, up, self.kind)

    @classmethod
    def install(cls) -> None:
        replace(cls, "forward")  # `forward_native` may be static, so its signature says nothing.


class FerruleSiluAndMul(_Gated, SiluAndMul):
    kind = "silu"


class FerruleGeluAndMul(_Gated, GeluAndMul):
    @property
    def kind(self) -> str:
        return {"none": "gelu", "tanh": "gelu_tanh"}[self.approximate]


def install(part: str) -> None:
    FerruleSiluAndMul.install()
    FerruleGeluAndMul.install()
