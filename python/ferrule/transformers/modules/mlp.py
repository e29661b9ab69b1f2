"""Gated MLPs, with the activation and the product in one kernel."""

from torch import Tensor, nn

from ferrule.ops.elementwise import geglu, swiglu
from ferrule.transformers.extension import is_watched, suits_kernels
from ferrule.transformers.modules.projections import Projecting, apply_linear

_GLUS = {"SiLU": swiglu, "SiLUActivation": swiglu, "GELUTanh": geglu}


def glu(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    """`activation(gate) * up`"""
    kind = type(activation)
    fused = _GLUS.get(kind.__name__) if kind.__module__.startswith(("torch.", "transformers.")) else None
    if fused is None or is_watched(activation) or not suits_kernels(gate):
        return activation(gate) * up
    return fused(gate, up)


class FusedMlp(Projecting):
    projection_names = ("gate_proj", "up_proj")
    act_fn: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(self.down_proj, glu(self.act_fn, *self.project(x)))
