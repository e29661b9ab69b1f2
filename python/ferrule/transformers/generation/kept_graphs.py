"""Keeps a model's last decode graph for its next call of `generate`, since recording costs as much as many steps."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ferrule.runtime.backends import chosen_backend, is_batch_invariant
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.snapshot import Snapshot
from ferrule.transformers.modules.mtp import mtp_block_of
from ferrule.transformers.modules.replacement import original_class_of
from ferrule.transformers.overrides import override
from ferrule.transformers.recognise.code import code_of


def _surroundings(device: torch.device) -> tuple[Any, ...]:
    """What the choice of kernels and the use of the buffers depend on."""
    stream = torch.accelerator.current_stream(device) if device.type != "cpu" else None
    precision = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    kernels = chosen_backend(), is_batch_invariant()
    return device, stream, precision, kernels, torch.get_num_threads(), torch.is_inference_mode_enabled()


class ModelState:
    """All that a recording has taken from a model, but for the values in its tensors, which each call reads anew."""

    def __init__(self, modules: list[Any], device: torch.device) -> None:
        owners = [each for module in modules for name in ("config", "shared") if (each := vars(module).get(name))]
        self._attributes = Snapshot.of([*modules, *{id(each): each for each in owners}.values()])
        self._kinds = [type(module) for module in modules]
        self._codes = {kind: code_of(kind) for kind in set(map(original_class_of, modules))}
        tensors = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
        self._tensors = [each for each in tensors if each is not None]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._surroundings = _surroundings(device)

    def holds(self, modules: list[Any], device: torch.device) -> bool:
        return (
            self._surroundings == _surroundings(device)
            and self._kinds == [type(module) for module in modules]
            and not self._attributes.has_changed()
            and self._addresses == list(map(Tensor.data_ptr, self._tensors))
            and all(code_of(kind) is code for kind, code in self._codes.items())
        )


@dataclass
class KeptGraph:
    graph: DecodeGraph
    state: ModelState


_kept: WeakKeyDictionary[Any, KeptGraph] = WeakKeyDictionary()


def keep(model: Any, graph: KeptGraph) -> None:
    _kept[model] = graph


def take(model: Any) -> KeptGraph | None:
    """A graph serves one call at a time."""
    return _kept.pop(model, None)


def _apply(model: Any, *arguments: Any, **named: Any) -> Any:
    """Stored pickles name this function and the next."""
    take(model)
    if (block := mtp_block_of(model)) is not None:
        take(block)
        block._apply(*arguments, **named)
    return type(model)._apply(model, *arguments, **named)


def load_state_dict(model: Any, *arguments: Any, **named: Any) -> Any:
    take(model)
    return type(model).load_state_dict(model, *arguments, **named)


def drop_when_weights_move(model: Any) -> None:
    """A kept graph would hold the old weights' memory, as after `model.to("cpu")`."""
    take(model)
    override(model, "_apply", _apply)
    override(model, "load_state_dict", load_state_dict)
