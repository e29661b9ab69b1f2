"""Kimi Delta Attention (KDA): a DeltaNet layer whose forget gate has a value for each key channel."""

from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.elementwise import activation
from ferrule.transformers.modules.deltanet import FusedDeltaNet, Projected
from ferrule.transformers.modules.projections import apply_linear, project
from ferrule.transformers.modules.replacement import Replacement, is_watched, replaced_class
from ferrule.transformers.recognise.probe import BlackBox, Probe, require, widths_of

_GATE_OPS = ("add", "mul", "neg", "exp", "log", "softplus", "gt", "where")


class ForgetGate(Replacement[bool]):
    """`-exp(A_log) * softplus(projections + dt_bias)`, which the delta rule's kernels can compute themselves."""

    f_a_proj: nn.Module
    f_b_proj: nn.Module
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return module._modules.keys() == {"f_a_proj", "f_b_proj"} and module._parameters.keys() == {"A_log", "dt_bias"}

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> bool | None:
        widths: Any = {name: widths_of(child) for name, child in module.named_children()}
        # Large enough to pass the threshold of softplus.
        boxes = {
            name: BlackBox(probe, each[0], each[1], scale=20 if name == "f_b_proj" else 1)
            for name, each in widths.items()
        }
        twin, x = probe.twin(module, original_class, boxes), probe.random(2, 9, widths["f_a_proj"][0])
        expected = probe.run(_GATE_OPS, twin.forward, x)
        twin.__class__ = replaced_class(cls, original_class)  # type: ignore[arg-type]
        a_log, dt_bias = twin.raw_parameters().values()
        got = -a_log.exp()[:, None] * nn.functional.softplus(twin.raw(x) + dt_bias)
        require(got.shape == expected.shape and torch.allclose(got, expected, rtol=1e-5, atol=1e-5))
        return True

    def raw(self, x: Tensor) -> Tensor:
        return apply_linear(self.f_b_proj, apply_linear(self.f_a_proj, x)).unflatten(-1, (self.A_log.numel(), -1))

    def raw_parameters(self) -> dict[str, Tensor]:
        return {"a_log": self.A_log.view(-1), "dt_bias": self.dt_bias.view(self.A_log.numel(), -1)}


class _GateBox(BlackBox):
    def __init__(self, probe: Probe, width: int, heads: int, size: int) -> None:
        super().__init__(probe, width, heads * size)
        self._heads = heads

    def forward(self, x: Tensor) -> Tensor:
        values = super().forward(x)
        return self._probe.unchecked(lambda: -values.abs().unflatten(-1, (self._heads, -1)) / 4)


class KimiDeltaAttention(FusedDeltaNet):
    _projections = ("q_proj", "k_proj", "v_proj", "b_proj")
    _norm_name = "o_norm"
    num_heads: int
    head_dim: int
    forget_gate: Any
    o_norm: nn.Module
    o_proj: nn.Module

    num_k_heads = num_v_heads = property(lambda self: self.num_heads)  # type: ignore[assignment]
    head_k_dim = head_v_dim = property(lambda self: self.head_dim)  # type: ignore[assignment]

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        others = module._modules.keys() - {*cls._projections, "conv1d", "forget_gate", "o_norm", "o_proj"}
        return "forget_gate" in module._modules and others in ({"g_proj"}, {"g_a_proj", "g_b_proj"})

    @classmethod
    def _other_boxes(cls, module: Any, probe: Probe) -> dict[str, nn.Module]:
        return {"forget_gate": _GateBox(probe, module.q_proj.in_features, module.num_heads, module.head_dim)}

    @property
    def _has_raw_gates(self) -> bool:
        gate = self.forget_gate
        return isinstance(gate, ForgetGate) and not is_watched(gate) and gate.form is not None

    def _projected(self, x: Tensor) -> Projected:
        *qkv, b = project(self, self._projections, x)
        z = x
        for name in ("g_proj", "g_a_proj", "g_b_proj"):
            z = apply_linear(self._modules[name], z) if name in self._modules else z
        a, b = (self.forget_gate.raw(x), b) if self._has_raw_gates else (self.forget_gate(x), activation(b, "sigmoid"))
        return Projected(tuple(each.flatten(0, 1) for each in qkv), *(each.flatten(0, 1) for each in (z, b, a)))

    def _gate_parameters(self) -> dict[str, Any]:
        return self.forget_gate.raw_parameters() if self._has_raw_gates else {}

    def _output(self, x: Tensor, gate: Tensor) -> Tensor:
        return apply_linear(self.o_proj, self.o_norm(x[:, :, :, 0], gate[:, :, :, 0]).flatten(2))
