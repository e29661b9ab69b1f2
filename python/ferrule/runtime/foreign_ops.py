"""A PyTorch op that Ferrule lacks, bound to its arguments and to fixed buffers for its results."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.runtime.op_traits import Traits
from ferrule.runtime.result_shapes import allocate, map_tensors, result_layouts, tensors_in
from ferrule.runtime.torch_internals import function_of

_CPU = torch.device("cpu")


class ForeignOp(NamedTuple):
    name: str
    run: Callable[[], Any]
    reads: list[Tensor]
    updates: list[Tensor]
    results: list[Tensor]
    has_side_effects: bool


def _result_device(tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
    if (device := kwargs.get("device")) is not None:
        return device
    # Scalars and indices on the CPU may stand beside tensors on a GPU.
    return next((each.device for each in tensors if not each.is_cpu), _CPU)


def _copy_result(call: Callable[[], Tensor], buffer: Tensor) -> None:
    buffer.copy_(call())


def _copy_results(call: Callable[[], Any], buffers: Any) -> None:
    def copy(buffer: Any, result: Any) -> None:
        if isinstance(buffer, list):
            for pair in zip(buffer, result, strict=True):
                copy(*pair)
        # Some kernels leave out a result that only a backward pass would read.
        elif isinstance(buffer, Tensor) and result is not None and result.shape == buffer.shape:
            buffer.copy_(result)

    copy(buffers, call())


def _bind(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], buffers: Any) -> Callable[[], Any]:
    if traits.name in ("aten._to_copy", "aten.clone") and isinstance(args[0], Tensor):
        return partial(buffers.copy_, args[0])
    if traits.out_overload is not None:
        outs = dict(zip(traits.out_names, buffers if isinstance(buffers, list) else [buffers], strict=True))
        options = {key: value for key, value in kwargs.items() if key not in traits.out_lacks}
        return partial(function_of(traits.out_overload), *args, **options, **outs)
    call = partial(function_of(func), *args, **kwargs)
    if None not in traits.returned:
        return call
    return partial(_copy_result if isinstance(buffers, Tensor) else _copy_results, call, buffers)


def bind_foreign_op(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> tuple[ForeignOp, Any]:
    """The op for a replay, and what its caller gets now."""
    given = dict(zip(traits.parameters, args, strict=False)) | kwargs
    layouts = result_layouts(func, traits, args, kwargs)

    # The op keeps aliases, since the caller may yet change a tensor's shape in place, or its `data`.
    args = map_tensors(Tensor.detach, args)
    kwargs = {key: map_tensors(Tensor.detach, value) for key, value in kwargs.items()}
    named = dict(zip(traits.parameters, args, strict=False)) | kwargs
    tensors = tensors_in(named.values())
    updates = tensors_in(map(named.get, traits.written))
    if named.get("training") and "running_mean" in named:  # The schemas of batch norm do not say so.
        updates += tensors_in((named["running_mean"], named["running_var"]))

    device = _result_device(tensors, kwargs)
    if len(traits.returned) == 1:
        layouts = [layouts]
    buffers = [
        None if name else allocate(each, device) for name, each in zip(traits.returned, layouts or (), strict=True)
    ]
    results = tuple(
        given[name] if name else map_tensors(Tensor.detach, buffer)
        for name, buffer in zip(traits.returned, buffers, strict=True)
    )
    is_random = traits.is_random and named.get("dropout_p", 0 if "dropout_p" in traits.parameters else 1) != 0
    op = ForeignOp(
        traits.name,
        _bind(func, traits, args, kwargs, buffers[0] if len(buffers) == 1 else buffers),
        tensors if traits.reads_values else [],
        updates,
        tensors_in(buffers),
        # An op with no result is an assertion, and a custom op may keep state of its own.
        is_random or not (traits.returned or updates) or func.namespace != "aten",
    )
    return op, results[0] if len(results) == 1 else results or None
