"""Linear layers and embeddings over GGUF weights. They are instances of PyTorch's classes, which PEFT asks for."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ferrule.ops.packed import pack
from ferrule.ops.quant import quantize, quantized_embedding, quantized_matmul
from ferrule.runtime.quant_type import FLOAT_TYPES, row_bytes_of
from ferrule.transformers.modules.quantized_weight import QuantizedWeight, values_of, weight_of
from ferrule.transformers.modules.quantized_weight import SharedWeight as SharedWeight

ANCHOR = "anchor"
_mixed_classes: dict[tuple[type, ...], type] = {}


class Mixable(nn.Module):
    """A quantised module that can be mixed with an original class, whose own methods it so keeps."""

    mixed_from: ClassVar[tuple[type, ...]] = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not vars(type(self)).get("mixed_from"):
            return super().__reduce_ex__(protocol)
        return new_mixed, self.mixed_from, self.__getstate__()


def mixed_class(*bases: type) -> Any:
    first, second = bases
    name = (second if issubclass(first, Mixable) else first).__name__
    if bases not in _mixed_classes:
        _mixed_classes[bases] = type(f"Quantized{name}", bases, {"mixed_from": bases})
    return _mixed_classes[bases]


def new_mixed(*bases: type) -> Any:
    """Stored pickles name this function."""
    return object.__new__(mixed_class(*bases))


class QuantizedMatrix(Mixable):
    """A module whose `weight` is a `PackedWeight`. Its `state_dict` holds the GGUF bytes."""

    is_transposed: ClassVar[bool] = False
    activation_dtype = torch.float32
    assigned: list[nn.Parameter] | None = None
    """While `load_adapter` runs, the floats that it gives as the weight."""

    def __init__(self, shared: SharedWeight, dtype: torch.dtype = torch.float32) -> None:
        nn.Module.__init__(self)
        self.hold(shared, dtype)

    def hold(self, shared: SharedWeight, dtype: torch.dtype) -> None:
        self.shared = shared
        self.type_id = int(shared.packed.qtype)
        self.activation_dtype = dtype

    @property
    def weight(self) -> Any:
        if torch.compiler.is_compiling():  # It drops the copy if only the dtype or the shape is read.
            return values_of(self.shared.packed, self.activation_dtype, self.is_transposed)
        return weight_of(self.shared, self.activation_dtype, self.is_transposed)

    @weight.setter
    def weight(self, tied: Any) -> None:
        if not isinstance(tied, QuantizedWeight) or tied.shared.packed.shape != self.shared.packed.shape:
            raise RuntimeError("the weight of a quantised module can only be tied to a quantised one of its shape")
        self.hold(tied.shared, self.activation_dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif self.assigned is None or param is None:
            raise RuntimeError("the weight of a quantised module cannot be replaced; do that before quantising")
        else:
            self.assigned.append(param)

    def take_from_adapter(self, prefix: str, values: Tensor) -> None:
        """PEFT saves the floats of an adapted embedding or output layer, and of a module that was trained whole.

        The former are packed again. The latter is part of the adapter, so it becomes a module of floats.
        """
        packed = self.shared.packed
        values = values.to(packed.device)
        if ".modules_to_save." not in prefix and packed.qtype.can_quantize:
            rows = values.mT.contiguous() if self.is_transposed else values
            self.shared.packed = pack(quantize(rows, self.type_id), self.type_id)
            return
        weight = nn.Parameter(values.to(self.activation_dtype, copy=True), requires_grad=False)
        original_class: Any = next(kind for kind in type(self).__mro__ if not issubclass(kind, Mixable))
        self.__class__ = original_class
        del self.shared, self.type_id
        self._parameters.pop(ANCHOR, None)
        self._parameters["weight"] = weight

    def add_anchor(self) -> None:
        """An empty parameter, since a model takes its dtype and device from its first. No `state_dict` holds it."""
        empty = torch.empty(0, dtype=self.activation_dtype, device=self.shared.packed.device)
        self.register_parameter(ANCHOR, nn.Parameter(empty, requires_grad=False))

    def extra_repr(self) -> str:
        return f"{list(self.shared.packed.shape)}, {self.shared.packed.qtype.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        moved = fn(torch.empty(0, dtype=self.activation_dtype, device=self.shared.packed.device))
        self.shared.packed = self.shared.packed.to(moved.device)
        self.activation_dtype = moved.dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.shared.packed.unpack() if self.assigned is None else self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + ANCHOR, None)

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, packed = prefix + "weight", self.shared.packed
        *outer, width = packed.shape
        stored = state_dict.get(key)
        shapes = {each: [*outer, row_bytes_of(width, each)] for each in (packed.qtype, *self.shared.loadable_types)}
        qtype = next(
            (each for each, shape in shapes.items() if stored is not None and list(stored.shape) == shape), packed.qtype
        )
        shape = shapes[qtype]
        is_adapted = prefix.endswith(".base_layer.") or ".modules_to_save." in prefix
        if is_adapted and stored is not None and stored.dtype in FLOAT_TYPES and stored.shape == self.weight.shape:
            self.take_from_adapter(prefix, stored)
            rest = state_dict | {key: self.state_dict()["weight"]}
            self._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
            return
        if stored is None:
            missing_keys.append(key)
        elif stored.dtype != torch.uint8 or list(stored.shape) != shape:
            error_msgs.append(
                f"{key} must be {packed.qtype.name} bytes, uint8 {shape}, got {stored.dtype} {list(stored.shape)}"
            )
        else:
            self.shared.packed = pack(stored.to(packed.device), qtype)
            self.type_id = int(qtype)
        rest = {name: value for name, value in state_dict.items() if name != key}
        if ANCHOR in self._parameters:
            rest[prefix + ANCHOR] = self._parameters[ANCHOR]
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


class QuantizedLinear(QuantizedMatrix, nn.Linear):
    def __init__(self, shared: SharedWeight, bias: nn.Parameter | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(shared, dtype)
        self.out_features, self.in_features = shared.packed.shape
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        product = quantized_matmul(input, self.shared.packed, self.type_id)
        return product if self.bias is None else product.add_(self.bias)


class QuantizedConv1D(QuantizedMatrix, Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer. Its `weight` is `[in, out]`, and is packed as `[out, in]`, as any other."""

    is_transposed = True
    bias: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        return quantized_matmul(x, self.shared.packed, self.type_id).add_(self.bias)

    __repr__ = nn.Module.__repr__


class TiledLinear(QuantizedLinear):
    """Its input is `[groups, members, size]`, flattened, and its columns are `[members, groups, size]`.

    They cannot be put in the input's order, since a block spans several members.
    """

    def __init__(self, plain: QuantizedLinear, groups: int, size: int) -> None:
        super().__init__(plain.shared, plain.bias, plain.activation_dtype)
        self.input_shape = groups, self.in_features // (groups * size), size
        # With this key, its `state_dict` fits no layer that would misread the columns.
        self.register_buffer("tiling", torch.tensor(self.input_shape))

    @property  # type: ignore[misc]
    def weight(self) -> Any:  # type: ignore[override]
        weight = QuantizedWeight(self.shared, self.activation_dtype)
        weight.tiles = self.input_shape
        return weight

    def forward(self, input: Tensor) -> Tensor:
        return self.of_tiles(input.unflatten(-1, self.input_shape).transpose(-3, -2).flatten(-3))

    def of_tiles(self, x: Tensor) -> Tensor:
        return super().forward(x)


class QuantizedEmbedding(QuantizedMatrix, nn.Embedding):
    scale: Tensor
    is_scaled = False
    padding_idx = max_norm = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(self, shared: SharedWeight, scale: float, dtype: torch.dtype) -> None:
        super().__init__(shared, dtype)
        self.num_embeddings, self.embedding_dim = shared.packed.shape
        self.is_scaled = scale != 1
        self.register_buffer("scale", torch.tensor(scale, dtype=dtype, device=shared.packed.device), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        rows = quantized_embedding(input, self.shared.packed, self.type_id, self.activation_dtype)
        return rows.mul_(self.scale) if self.is_scaled else rows


def make_quantized(module: Any, shared: SharedWeight, dtype: torch.dtype, is_plain: bool = False) -> Any:
    """Makes a linear layer or an embedding a quantised one, in place, so that it keeps its hooks and attributes.

    A subclass keeps its own code, such as an embedding's scale, unless it `is_plain`.
    """
    bases = {nn.Linear: QuantizedLinear, nn.Embedding: QuantizedEmbedding, Conv1D: QuantizedConv1D}
    base = next(each for each in bases if isinstance(module, each))
    del module.weight
    module.__class__ = bases[base] if is_plain or type(module) is base else mixed_class(type(module), bases[base])
    module.hold(shared, dtype)
    if base is Conv1D:
        module.out_features, module.in_features = shared.packed.shape
    return module
