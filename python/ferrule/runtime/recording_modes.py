"""The two modes of PyTorch through which a recorder sees a block.

The dispatch mode sees every op. The function mode, above it, sees the methods that read memory without calling an op.
It also takes views and the commonest ops past the dispatch mode, whose trip through Python is slower.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ferrule.runtime.op_traits import Kind, NotRecordableError, traits_of
from ferrule.runtime.recorder import Recorder
from ferrule.runtime.result_shapes import tensors_in
from ferrule.runtime.torch_internals import DispatchMode, below_autograd, decompose, without_dispatch_modes

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class OpMode(DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(each not in _PLAIN_TENSORS for each in types):
            return NotImplemented  # The subclass turns the call into ops on plain tensors, which come here.
        kwargs = kwargs or {}
        traits = traits_of(func)
        kind = traits.kind
        if kind is Kind.FOREIGN:
            return self._recorder.call_pytorch(func, traits, args, kwargs)
        if kind is Kind.COMPOSITE:
            return decompose(self, func, args, kwargs)
        if kind is Kind.METADATA:
            return func(*args, **kwargs)
        if kind is Kind.FERRULE or kind is Kind.ALLOCATION:
            return self._recorder.call(func, *args, **kwargs)
        if kind is Kind.CONSTANT:
            return self._recorder.take_constant(args[0])
        if kind is Kind.RESIZE:
            raise NotRecordableError.of(traits.name, "changes the memory of a tensor")
        tensors = tensors_in((*args, *kwargs.values()))
        if all(map(self._recorder.is_constant, tensors)):
            return func(*args, **kwargs)
        for tensor in tensors:
            self._recorder.check_computed(traits.name, tensor)
        raise NotRecordableError.of(traits.name, "hands a tensor's values to Python")


def _methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split()]


_PLAIN_TYPES = frozenset((int, type(None), type(...), torch.Size, torch.dtype))


def _is_plain(values: Any) -> bool:
    """Whether no tensor hides among sizes or indices. As an index, a list or a bool is no view either."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            continue
        if kind is slice:
            value = value.start, value.stop, value.step
        elif kind is not tuple:
            return False
        if not _is_plain(value):
            return False
    return True


def _is_basic_index(index: Any) -> bool:
    if type(index) is not tuple:
        return type(index) is not torch.Size and _is_plain((index,))
    return not any(isinstance(each, tuple) for each in index) and _is_plain(index)


def _keeps_memory(args: Any) -> bool:
    return args[0].is_contiguous() and _is_plain(args[1:])


def _are_operands(x: Any, other: Any) -> bool:
    return type(x) in _PLAIN_TENSORS and type(other) in (*_PLAIN_TENSORS, float, int)


def _is_same_type(args: Any) -> bool:
    return (
        len(args) == 2
        and isinstance(args[1], torch.dtype | torch.device)
        and args[1] in (args[0].dtype, args[0].device)
    )


_QUERIES = frozenset(
    _methods("size dim numel stride is_contiguous element_size storage_offset data_ptr is_floating_point __len__")
    + [each.__get__ for each in _methods("shape dtype device ndim requires_grad is_cpu is_cuda is_meta layout")]
)
# For each function, whether a call with these positional arguments and no others returns a view.
_VIEWS: dict[Any, Callable[[Any], bool]] = {
    **dict.fromkeys(
        _methods("view transpose t permute unsqueeze squeeze expand narrow select chunk unbind split unflatten"),
        lambda args: _is_plain(args[1:]),
    ),
    **dict.fromkeys(_methods("reshape flatten contiguous"), _keeps_memory),
    **dict.fromkeys([Tensor.view_as, Tensor.expand_as, Tensor.T.__get__], lambda args: True),  # type: ignore[attr-defined]
    Tensor.split_with_sizes: lambda args: _is_plain((*args[1], *args[2:])),
    Tensor.__getitem__: lambda args: _is_basic_index(args[1]),
    Tensor.to: _is_same_type,
    Tensor.float: lambda args: args[0].dtype == torch.float32,
    Tensor.type_as: lambda args: args[0].dtype == args[1].dtype and args[0].device == args[1].device,
}
_ARITHMETIC = {Tensor.add: torch.ops.aten.add.Tensor, Tensor.mul: torch.ops.aten.mul.Tensor}
_READS = frozenset(_methods("tolist numpy __array__ __dlpack__"))
_PRINTS = frozenset(_methods("__repr__ __format__ __deepcopy__"))
# They read the tensors in a nested list with the dispatch mode turned off.
_CONSTRUCTORS = frozenset((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor))
_OVERLOAD = type(torch.ops.aten.add.Tensor)


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, guards_storage: bool) -> None:
        self._recorder = recorder
        self._guards_storage = guards_storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type(func) is _OVERLOAD and func.namespace == "ferrule":
            with without_dispatch_modes():
                return self._recorder.call(func, *args, **(kwargs or {}))
        if func in _QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        is_view = _VIEWS.get(func)
        if is_view is not None and not kwargs and type(args[0]) in _PLAIN_TENSORS and is_view(args):
            with without_dispatch_modes():
                return func(*args)
        kwargs = kwargs or {}
        if func in _ARITHMETIC and not kwargs and len(args) == 2 and _are_operands(*args):
            overload = _ARITHMETIC[func]
            with without_dispatch_modes():
                return self._recorder.call_pytorch(overload, traits_of(overload), args, kwargs)
        if func in _READS or func in _PRINTS:
            check = self._recorder.note_host_read if func in _READS else self._recorder.check_computed
            check(func.__name__, args[0])
            with without_dispatch_modes():
                return func(*args, **kwargs)
        if func in _CONSTRUCTORS:
            for tensor in tensors_in(each for each in (*args, *kwargs.values()) if not isinstance(each, Tensor)):
                self._recorder.note_host_read(func.__name__, tensor)
        elif func is Tensor.untyped_storage and self._guards_storage:  # Pickling calls it.
            self._recorder.check_computed(func.__name__, args[0])
        # Autograd would decompose a composite op before the dispatch mode could keep it whole.
        with below_autograd():
            return func(*args, **kwargs)
