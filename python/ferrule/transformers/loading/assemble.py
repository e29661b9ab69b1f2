"""Puts tensors that were read into a model on the meta device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.packed import PackedWeight
from ferrule.transformers.loading.precision import dtype_of_tensor
from ferrule.transformers.loading.skeleton import restore_buffers
from ferrule.transformers.modules.joined import JoinedLinear
from ferrule.transformers.modules.quantized import QuantizedLinear, SharedWeight, TiledLinear
from ferrule.transformers.packed_methods import is_quantized
from ferrule.transformers.quantize.packing import install
from ferrule.transformers.quantize.targets import Target


class Assembly:
    """Collects the tensors, by their keys in the finished model's `state_dict`."""

    def __init__(self, model: Any, targets: list[Target], dtype: torch.dtype) -> None:
        self._model, self._targets, self._dtype = model, targets, dtype
        self._empty = model.state_dict()
        self.packed: dict[str, SharedWeight] = {}
        self.floats: dict[str, Tensor] = {}
        self.tilings: dict[str, tuple[int, int]] = {}
        self.joined: dict[str, tuple[list[PackedWeight], Tensor | None]] = {}
        """The parts of a matrix, and the order of their rows."""
        restore_buffers(model)

    def dtype_of(self, key: str) -> torch.dtype:
        """That of a tensor which is not packed."""
        if (empty := self._empty.get(key)) is not None and empty.dtype != self._dtype:
            return empty.dtype
        return dtype_of_tensor(self._model, key, self._dtype)

    def finish(self, ties: Mapping[str, str]) -> None:
        """`ties` has the source of each tied tensor. A bias that is still missing is left out, or else zero."""
        model = self._model
        self.packed |= {key: self.packed[source] for key, source in ties.items() if source in self.packed}
        for target in self._targets:
            weights = {name: self.packed.pop(key) for name in target.parts if (key := target.key(name)) in self.packed}
            if weights.keys() == target.parts.keys():
                install(target, weights, self._dtype)
        if self.packed:
            raise ValueError(f"the tensor {min(self.packed)!r:.80} is no matrix that can be packed")
        self._wrap_layers()
        for key, values in self.floats.items():
            self._set(key, values)
        for key, source in ties.items():
            if source in self.floats:
                path, _, name = source.rpartition(".")
                self._set(key, getattr(model.get_submodule(path), name))
        self._fill_biases()

    def _wrap_layers(self) -> None:
        for key, tiling in self.tilings.items():
            path = key.removesuffix(".weight")
            self._model.set_submodule(path, TiledLinear(self._model.get_submodule(path), *tiling))
        for key, (weights, order) in self.joined.items():
            path = key.removesuffix(".weight")
            parts = [QuantizedLinear(SharedWeight(each), None, self._dtype) for each in weights]
            self._model.set_submodule(path, JoinedLinear(parts, order, self._model.get_submodule(path).bias))

    def _set(self, key: str, values: Tensor) -> None:
        path, _, name = key.rpartition(".")
        try:
            module = self._model.get_submodule(path)
            empty = getattr(module, name)
        except AttributeError:
            raise ValueError(f"it has the tensor {key!r:.80}, which is no part of the model") from None
        if not isinstance(empty, Tensor) or empty.shape != values.shape:
            raise ValueError(
                f"tensor {key} must have shape {list(getattr(empty, 'shape', ()))}, got {list(values.shape)}"
            )
        is_new = isinstance(empty, nn.Parameter) and not isinstance(values, nn.Parameter)
        setattr(module, name, nn.Parameter(values, requires_grad=False) if is_new else values)

    def _fill_biases(self) -> None:
        model = self._model
        # A checkpoint of floats that is saved from the model must have each bias that its config asks for.
        is_packed = is_quantized(model)
        for key, empty in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
            if not empty.is_meta:
                continue
            if not key.endswith(".bias"):
                raise ValueError(f"it lacks the tensor {key}")
            module = model.get_submodule(key.removesuffix(".bias"))
            zeros = nn.Parameter(torch.zeros(empty.shape, dtype=empty.dtype, device="cpu"), requires_grad=False)
            module.bias = None if is_packed and isinstance(module, nn.Linear) else zeros
