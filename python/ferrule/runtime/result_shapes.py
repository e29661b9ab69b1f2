"""The shapes, strides and dtypes of a PyTorch op's results, found without running it on the caller's tensors."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.runtime.op_traits import NotRecordableError, Traits

_MAX_SIGNATURES = 8192
_SEQUENCES = list, tuple
_layouts: dict[Any, Any] = {}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return [map_tensors(change, each) for each in value] if isinstance(value, _SEQUENCES) else value


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def _layout(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple(map(_signature, value))
    # 1, 1.0 and True are equal, but promote differently.
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _from_samples(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a pointwise op. Their meta kernels import the compiler, which takes seconds."""

    def sample(tensor: Tensor) -> Tensor:
        return torch.ones((1,) * tensor.dim(), dtype=tensor.dtype, device="cpu")

    tensors = tensors_in((*args, *kwargs.values()))
    shape = torch.broadcast_tensors(*map(_meta_like, tensors))[0].shape
    named = dict(zip(traits.parameters, args, strict=False)) | kwargs
    if any(each.shape != shape for each in tensors_in(named.get(name) for name in traits.written)):
        raise RuntimeError("the result does not fit")
    result = func(*map_tensors(sample, args), **{key: map_tensors(sample, value) for key, value in kwargs.items()})
    # As PyTorch does, keep the order in which the first whole operand stores its axes.
    model = next((each for each in tensors if each.shape == shape and 0 not in each.stride()), None)
    order = torch.empty(shape, device="meta") if model is None else torch.empty_like(model, device="cpu")
    return map_tensors(lambda each: Layout(shape, order.stride(), each.dtype), result)


def _from_meta(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    args = map_tensors(_meta_like, args)
    kwargs = {key: map_tensors(_meta_like, value) for key, value in kwargs.items() if key != "pin_memory"}
    if "device" in traits.parameters[len(args) :]:
        kwargs["device"] = torch.device("meta")
    if "generator" in kwargs:
        kwargs["generator"] = None
    named = dict(zip(traits.parameters, args, strict=False)) | kwargs
    written = tensors_in(named.get(name) for name in traits.written)
    shapes = [each.shape for each in written]
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if traits.has_dynamic_shape or traits.name == "aten.one_hot":
            raise NotRecordableError.of(traits.name, "has a result whose shape depends on values") from error
        if isinstance(error, NotImplementedError) or func.namespace != "aten":
            raise NotRecordableError.of(traits.name, "has no meta kernel that gives its result's shape") from error
        raise
    if shapes != [each.shape for each in written]:
        raise NotRecordableError.of(traits.name, "resizes a tensor")
    return map_tensors(_layout, result)


def _infer(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    if not traits.returned and func.namespace != "aten":
        return None  # A custom op that only writes its arguments needs no fake.
    if traits.is_pointwise:
        try:
            return _from_samples(func, traits, args, kwargs)
        except RuntimeError:
            pass  # The CPU may lack the dtype. Otherwise the meta kernel says what is wrong.
    return _from_meta(func, traits, args, kwargs)


def result_layouts(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result with a `Layout` for each tensor, and a list for each tuple."""
    key = func, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values())), torch.get_default_dtype()
    if key not in _layouts:
        if len(_layouts) >= _MAX_SIGNATURES:
            _layouts.clear()
        _layouts[key] = _infer(func, traits, args, kwargs)
    return _layouts[key]


def allocate(layouts: Any, device: torch.device) -> Any:
    if type(layouts) is Layout:
        return torch.empty_strided(layouts.shape, layouts.strides, dtype=layouts.dtype, device=device)
    return [allocate(each, device) for each in layouts] if type(layouts) is list else layouts
