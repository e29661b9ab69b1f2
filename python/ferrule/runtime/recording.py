"""Keeps a run of op calls, to replay them from C++, or as one graph on CUDA."""

import ctypes
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.runtime.aten_overrides import STAND_INS
from ferrule.runtime.backends import is_recording, set_recorder
from ferrule.runtime.library import functions
from ferrule.runtime.scope import Scope

_new = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ferrule_py_new_recorder", functions))
_delete = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("ferrule_py_delete_recorder", functions))
_replay = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(("ferrule_py_replay", functions))

_aten = torch.ops.aten
_MOVE_NO_DATA = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten._unsafe_view}
_READS = {
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__repr__,
    Tensor.__format__,
    Tensor.untyped_storage,  # Pickling calls it.
    Tensor.__deepcopy__,
    Tensor.__float__,
    Tensor.__int__,
    Tensor.__index__,
    Tensor.__bool__,
}


class Recording:
    """What `record` yields. It keeps the memory of its calls' tensors alive; they must not be resized."""

    def __init__(self) -> None:
        self._handle = _new()
        if self._handle is None:
            raise MemoryError("record: out of memory")
        weakref.finalize(self, _delete, self._handle).atexit = False
        self._storages: list[torch.UntypedStorage] = []
        self._is_whole = False

    def replay(self) -> None:
        """Runs the calls on what their tensors hold now, on the current stream."""
        if not self._is_whole or is_recording():
            raise RuntimeError("replay: the recording must have ended without an error, and no other be in progress")
        if (error := _replay(self._handle)) is not None:
            raise RuntimeError(error.decode())

    def __reduce__(self) -> Any:
        raise TypeError("a Recording holds addresses, and cannot be copied or pickled")


class _Watcher(TorchDispatchMode):
    """Sees every op, so that none that a replay would leave out goes unnoticed."""

    def __init__(self, storages: list[torch.UntypedStorage]) -> None:
        super().__init__()
        self._storages = storages
        self.unwritten: set[int] = set()
        """The addresses of the storages whose values only a replay gives."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "ferrule":
            result = func(*args, **kwargs)
            results = [each for each in (result if isinstance(result, tuple) else (result,)) if each is not None]
            tensors = (*args, *kwargs.values(), *results)
            self._storages += [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor)]
            changed = [each for each, form in zip(args, func._schema.arguments, strict=False) if form.is_write]
            self.unwritten.update(
                each.untyped_storage().data_ptr() for each in (*changed, *results) if each is not None
            )
            return result
        is_composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if not is_composite and (func.is_view or func.overloadpacket in _MOVE_NO_DATA):
            return func(*args, **kwargs)
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            result = STAND_INS.get(func, func.decompose)(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
        if result is NotImplemented:
            raise RuntimeError(f"record: this call of {func} is none of Ferrule's ops, so it cannot be replayed")
        return result


class _ReadGuard(TorchFunctionMode):
    """These methods read a tensor's memory without calling an op."""

    def __init__(self, unwritten: set[int]) -> None:
        self._unwritten = unwritten

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].untyped_storage().data_ptr() in self._unwritten:
            raise RuntimeError(
                f"record: {func.__name__} reads a result, which has no values yet, so it cannot be replayed"
            )
        return func(*args, **(kwargs or {}))


class _Record(Scope[Recording]):
    def save(self) -> None:
        if is_recording():
            raise RuntimeError("record: another recording is in progress on this thread")
        self._had_grad = torch.is_grad_enabled()
        self._depths = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()

    def enter(self) -> Recording:
        self._recording = Recording()
        set_recorder(self._recording._handle)
        torch._C._set_grad_enabled(False)
        watcher = _Watcher(self._recording._storages)
        torch._C._push_on_torch_dispatch_stack(watcher)
        torch._C._push_on_torch_function_stack(_ReadGuard(watcher.unwritten))
        return self._recording

    def restore(self) -> None:
        while torch._C._len_torch_function_stack() > self._depths[1]:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > self._depths[0]:
            torch._C._pop_torch_dispatch_stack(None)
        torch._C._set_grad_enabled(self._had_grad)
        set_recorder(None)

    def succeed(self) -> None:
        self._recording._is_whole = True


def record() -> AbstractContextManager[Recording]:
    """Ferrule's ops in the block are checked and kept, and do not run: their results have no values before a replay.

    Views are free, and PyTorch's `+`, `*`, casts and embeddings of floats become Ferrule's. Any other op raises.
    """
    return _Record()
