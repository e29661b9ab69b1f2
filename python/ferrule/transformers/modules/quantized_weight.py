"""The `weight` of a quantised module, for code that takes it for a tensor of floats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import dequantize, quantize, quantized_embedding, quantized_matmul
from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType
from ferrule.runtime.torch_internals import tensor_without_memory, without_subclasses

_METADATA = {
    *("device", "dtype", "layout", "ndim", "shape", "dim", "size", "numel", "nelement", "element_size", "itemsize"),
    *("grad", "grad_fn", "requires_grad", "is_leaf", "is_floating_point", "is_complex", "is_contiguous", "get_device"),
    *("is_cpu", "is_cuda", "is_xpu", "is_meta", "is_nested", "is_sparse", "is_quantized", "__len__", "stride"),
}
_CASTS = ("to", "type_as", "float", "half", "bfloat16")
_WRITES = ("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_CANNOT_CHANGE = (
    "a quantised weight cannot be changed in place, since rounding would lose small changes; "
    "change it, or merge the adapter into it, before quantising"
)


@dataclass(eq=False)
class SharedWeight:
    """Tied modules hold the same one, so they stay tied when the model moves."""

    packed: PackedWeight
    loadable_types: tuple[QuantType, ...] = ()
    """Those that a `state_dict` may hold it in, besides its own."""


def values_of(packed: PackedWeight, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    values = dequantize(packed, packed.qtype, dtype if dtype in FLOAT_TYPES else None).to(dtype)
    return values.mT if is_transposed else values


class QuantizedWeight(Tensor, PackedWeight):  # type: ignore[misc]
    """To Ferrule's ops it is a `PackedWeight`. To PyTorch it is a read-only tensor in the activations' dtype.

    Products and look-ups read the packed bytes. Any other function gets a dequantised copy.
    """

    shared: SharedWeight
    is_transposed: bool
    tiles: tuple[int, int, int] | None = None
    """The input's shape, for the weight of a `TiledLinear`."""

    def __new__(cls, shared: SharedWeight, dtype: torch.dtype, is_transposed: bool = False) -> "QuantizedWeight":
        *outer, rows, width = shared.packed.shape
        shape = [*outer, width, rows] if is_transposed else [*outer, rows, width]
        return tensor_without_memory(cls, shape, dtype=dtype, device=shared.packed.device)

    def __init__(self, shared: SharedWeight, dtype: torch.dtype, is_transposed: bool = False) -> None:
        vars(self).update(vars(shared.packed), shared=shared, is_transposed=is_transposed)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.shared.packed.nbytes

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.shared.packed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.shared.packed.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        # Packed bytes are never written, so the copy may share them.
        return QuantizedWeight(SharedWeight(self.shared.packed), self.dtype, self.is_transposed)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA:
            with without_subclasses():
                return func(*args, **named)
        if (product := _product(func, *args, **named)) is not None:
            return product
        target = args[0] if args else named.get("tensor")
        if isinstance(target, cls) and (result := target._method(name, func, args[1:], named)) is not None:
            return result
        if isinstance(named.get("out"), cls):
            raise RuntimeError(_CANNOT_CHANGE)
        return func(*_dequantized(args), **_dequantized(named))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], cls) and func.overloadpacket.__name__.endswith("_"):
            raise RuntimeError(_CANNOT_CHANGE)
        return func(*_dequantized(args), **_dequantized(kwargs or {}))

    def _method(self, name: str, func: Callable[..., Any], args: Any, named: Any) -> "QuantizedWeight | None":
        """None if the method needs the values."""
        if name in ("data", "detach") or (name == "requires_grad_" and False in (*args, *named.values())):
            return self
        if name in ("T", "t", "mT") and self.dim() == 2 and self.tiles is None:
            return QuantizedWeight(self.shared, self.dtype, not self.is_transposed)
        if name in _CASTS and self.tiles is None:
            like = func(torch.empty(0, dtype=self.dtype, device=self.device), *args, **named)
            packed = self.shared.packed.to(like.device)
            shared = self.shared if packed is self.shared.packed else SharedWeight(packed)
            return QuantizedWeight(shared, like.dtype, self.is_transposed) if like.dtype in FLOAT_TYPES else None
        # RWKV rescales its weights by powers of two, which changes only the blocks' scales.
        if name in ("mul_", "div_") and len(args) == 1 and isinstance(args[0], int | float):
            values = func(dequantize(self.shared.packed, self.qtype), *args, **named)
            self.shared.packed = pack(quantize(values, self.qtype), self.qtype)
            return QuantizedWeight(self.shared, self.dtype, self.is_transposed)
        if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
            raise RuntimeError(_CANNOT_CHANGE)
        return None


# A weight keeps alive the objects whose ids are in its key.
_in_use: WeakValueDictionary[tuple[Any, ...], QuantizedWeight] = WeakValueDictionary()


def weight_of(shared: SharedWeight, dtype: torch.dtype, is_transposed: bool) -> QuantizedWeight:
    """Tied modules give the same object, since `is` is how ties are looked for."""
    key = id(shared), id(shared.packed._data), dtype, is_transposed
    if (weight := _in_use.get(key)) is None:
        weight = _in_use[key] = QuantizedWeight(shared, dtype, is_transposed)
    return weight


def _dequantized(value: Any) -> Any:
    if isinstance(value, QuantizedWeight):
        values = values_of(value.shared.packed, value.dtype, value.is_transposed)
        if value.tiles is None:
            return values
        groups, members, size = value.tiles
        return values.unflatten(-1, (members, groups, size)).transpose(-3, -2).flatten(-3)
    if type(value) in (list, tuple):
        return type(value)(map(_dequantized, value))
    return {name: _dequantized(each) for name, each in value.items()} if type(value) is dict else value


def _product(func: Any, x: Any = None, weight: Any = None, /, *rest: Any, **named: Any) -> Tensor | None:
    """The result, if it is a product or a look-up that can read the packed bytes."""
    if not isinstance(weight, QuantizedWeight) or weight.dim() != 2 or weight.tiles or isinstance(x, QuantizedWeight):
        return None
    packed = weight.shared.packed
    if func is functional.embedding and not weight.is_transposed and named.get("max_norm") is None:
        return quantized_embedding(x, packed, packed.qtype, weight.dtype)
    if not isinstance(x, Tensor) or x.dtype != weight.dtype:
        return None
    if func is functional.linear and not weight.is_transposed:
        product, bias = quantized_matmul(x, packed, packed.qtype), rest[0] if rest else named.get("bias")
        return product if bias is None else product.add_(bias)
    if func.__name__ in ("matmul", "__matmul__") and weight.is_transposed and not named:
        return quantized_matmul(x, packed, packed.qtype)
    return None
