"""Finds the modules whose matrices can be packed. It reads no values, so the model may be on the meta device."""

import inspect
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType
from ferrule.transformers.modules.expert_tables import packed_class_of
from ferrule.transformers.modules.experts import Experts, Part, uses_interface
from ferrule.transformers.modules.quantized import Mixable
from ferrule.transformers.modules.replacement import original_class_of
from ferrule.transformers.quantize.kept import kept_in_floats
from ferrule.transformers.recognise.probe import Probe, agree, on_clean_thread

_WEIGHT = {"": Part("weight")}


@dataclass(frozen=True)
class Target:
    module: Any
    parts: dict[str, Part]
    """By the name of the child that will hold each. The empty name is the module's own."""
    packed_class: Any = None
    """For experts."""
    is_plain: bool = False
    """Its class computes no more than `nn.Linear` does."""
    path: str = ""
    """The module's in the model, with a dot after it."""
    types: dict[str, QuantType] = field(default_factory=dict)
    """Of the parts, once they are planned."""
    earlier_type: QuantType | None = None
    """Release 0.1.0 gave an output layer the same type as the others."""

    @property
    def is_table(self) -> bool:
        """Whether it has a row for each token."""
        return isinstance(self.module, nn.Embedding) or self.earlier_type is not None

    def key(self, name: str) -> str:
        """A part's, in the `state_dict` of the quantised model."""
        return f"{self.path}{name}{'.' * bool(name)}weight"

    def parameters(self) -> list[nn.Parameter]:
        return [self.module.get_parameter(name) for name in {part.parameter for part in self.parts.values()}]

    def shapes(self) -> dict[str, torch.Size]:
        return {name: part.view(self.module.get_parameter(part.parameter)).shape for name, part in self.parts.items()}


def _is_linear(module: Any, probe: Probe) -> bool:
    weight, bias, x = probe.random(6, 8), probe.random(6), probe.random(2, 3, 8)
    twin = probe.twin(module, original_class_of(module), weight=weight, bias=bias)
    got = probe.run({"add", "addmm", "bmm", "linear", "matmul", "mm"}, twin.forward, x)
    return len(module._parameters) <= 2 and agree(got, nn.functional.linear(x, weight, twin.bias))


def _target_of(module: Any, outputs: list[Any]) -> Target | None:
    forward = original_class_of(module).forward
    if isinstance(module, nn.Embedding):
        # A table of positions takes a shape or an offset too. `max_norm` writes to the rows that it reads.
        takes_ids = len(inspect.signature(forward).parameters) == 2
        return Target(module, _WEIGHT) if takes_ids and module.max_norm is None else None
    if isinstance(module, Conv1D):
        return Target(module, {"": Part("weight", torch.t)}) if forward is Conv1D.forward else None
    if isinstance(module, nn.Linear):
        # An output layer is large and may be tied, so it is packed even if its own code must run.
        if forward is nn.Linear.forward or (module in outputs and not _confirms(module)):
            return Target(module, _WEIGHT)
        return Target(module, _WEIGHT, is_plain=True) if _confirms(module) else None
    kind = Experts if uses_interface(module) else packed_class_of(module)
    if kind is None or getattr(module, "_is_expert_parallel", False):
        return None
    return Target(module, kind.parts_of(module), kind)


def _confirms(module: Any) -> bool:
    try:
        return _is_linear(module, Probe())
    except Exception:  # Unknown code may fail in any way on a probe's input.
        return False


def _has_floats(target: Target) -> bool:
    """Not so after another library's quantising, pruning or sharding."""
    try:
        return all(type(each) is nn.Parameter and each.dtype in FLOAT_TYPES for each in target.parameters())
    except AttributeError:
        return False


def output_layers(model: nn.Module) -> list[Any]:
    owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    return [each.get_output_embeddings() for each in owners]


def find_targets(model: nn.Module, skipped: Collection[nn.Module] = ()) -> list[Target]:
    """Of any width."""
    kept, outputs = kept_in_floats(model) | set(skipped), output_layers(model)
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    # A `forward` on the instance is somebody's patch, such as for offloading, and must stay in charge.
    modules = [
        each for each in model.modules() if not (each in kept or isinstance(each, Mixable) or "forward" in vars(each))
    ]
    found = on_clean_thread(lambda: [_target_of(each, outputs) for each in modules])
    targets = [replace(each, path=paths[each.module]) for each in found if each is not None and _has_floats(each)]
    # A tie to a module that stays in floating point keeps the weight there.
    others = Counter(id(each) for module in model.modules() for each in module._parameters.values())
    others.subtract(id(each) for target in targets for each in target.parameters())
    return [target for target in targets if not any(others[id(each)] for each in target.parameters())]
