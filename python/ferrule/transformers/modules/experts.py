"""A layer's routed experts over GGUF weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ferrule.ops.moe import moe_combine
from ferrule.ops.quant import quantized_moe
from ferrule.transformers.modules.cpu_experts import run_on_cpu
from ferrule.transformers.modules.expert_gates import apply_gate, halves
from ferrule.transformers.modules.quantized import Mixable, QuantizedMatrix, SharedWeight, mixed_class


@dataclass(frozen=True)
class Part:
    """Where a matrix is in an original module: the name of a parameter, and a view of it that is `[..., out, in]`."""

    parameter: str
    view: Callable[[Tensor], Tensor] = lambda values: values


def uses_interface(module: Any) -> bool:
    """Transformers' experts interface describes its formula, by these flags."""
    return {"has_gate", "has_bias", "is_transposed", "config"} <= vars(module).keys()


def combine(module: Any, results: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if getattr(module, "has_post_expert_norm", False):
        normed = module._apply_post_expert_norm(results.flatten(0, 1), ids.flatten())
        return moe_combine(normed.view(results.shape), weights).to(results.dtype)
    return moe_combine(results, weights)


class ExpertMatrices(QuantizedMatrix):
    """One projection of all the experts."""

    def __init__(
        self, shared: SharedWeight, bias: nn.Parameter | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(shared, dtype)
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        return quantized_moe(x, self.shared.packed, self.type_id, expert_ids, bias=self._parameters.get("bias"))


class Experts(Mixable):
    """Keeps the gate and up projections apart, since a file may give them different types.

    It is mixed with the original class, whose gate and norm it may call. At first each projection holds only its
    original `weight` and `bias`, and must be replaced by `ExpertMatrices`.
    """

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    act_fn: nn.Module
    stays_on_cpu = False
    """Wherever the rest of the model goes."""

    def __init__(self, original: nn.Module) -> None:
        vars(self).update(
            {name: copy.copy(each) if isinstance(each, dict) else each for name, each in vars(original).items()}
        )
        kind, original_class = type(self), cast(Any, type(original))
        self.__class__ = original_class
        kind.take_over(self)

    @classmethod
    def parts_of(cls, module: Any) -> dict[str, Part]:
        def rows(values: Tensor) -> Tensor:
            return values.mT if module.is_transposed and values.dim() == 3 else values

        def half(index: int) -> Part:
            # A bias has no last dimension of inputs.
            return Part("gate_up_proj", lambda values: halves(module, rows(values), 1 - values.dim())[index])

        first = {"gate_proj": half(0), "up_proj": half(1)} if module.has_gate else {"up_proj": Part("up_proj", rows)}
        return first | {"down_proj": Part("down_proj", rows)}

    @classmethod
    def take_over(cls, module: Any) -> None:
        """Changes an original module in place."""
        parts, holders = cls.parts_of(module), {}
        for name, part in parts.items():
            tensors = {"weight": part.view(module.get_parameter(part.parameter).detach())}
            if getattr(module, "has_bias", False):
                tensors["bias"] = part.view(module.get_parameter(f"{part.parameter}_bias").detach()).contiguous()
            holders[name] = nn.ParameterDict({key: nn.Parameter(each, False) for key, each in tensors.items()})
        for path in {part.parameter for part in parts.values()}:
            owner, _, name = path.rpartition(".")
            for each in (name, f"{name}_bias"):
                module.get_submodule(owner)._parameters.pop(each, None)
        module.__class__ = mixed_class(cls, type(module))
        module._modules.update(holders)

    def results_of(self, x: Tensor, ids: Tensor) -> Tensor:
        """`[T, k, hidden]`: what each of a token's experts makes of it."""
        up = self.up_proj(x, ids)
        inner = apply_gate(self, self.gate_proj(x, ids), up) if "gate_proj" in self._modules else self.act_fn(up)
        return self.down_proj(inner, ids)

    def compute(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return combine(self, self.results_of(x, ids), ids, weights)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.stays_on_cpu:
            return run_on_cpu(self, hidden_states, top_k_index, top_k_weights)
        return self.compute(hidden_states, top_k_index, top_k_weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply((lambda each: fn(each).cpu()) if self.stays_on_cpu else fn, recurse)
