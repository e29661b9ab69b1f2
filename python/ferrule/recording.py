"""Keeps a run of op calls, to replay them from C++, or as one graph on CUDA."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule._library import functions
from ferrule._stand_ins import STAND_INS
from ferrule.runtime import is_recording, recording_into

_new = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ferrule_py_new_recorder", functions))
_delete = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("ferrule_py_delete_recorder", functions))
_replay = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(("ferrule_py_replay", functions))

_aten = torch.ops.aten
_MOVE_NO_DATA = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten._unsafe_view}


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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "ferrule":
            result = func(*args, **kwargs)
            tensors = (*args, *kwargs.values(), *(result if isinstance(result, tuple) else (result,)))
            self._storages += [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor)]
            return result
        is_composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if not is_composite and (func.is_view or func.overloadpacket in _MOVE_NO_DATA):
            return func(*args, **kwargs)
        with self:
            result = STAND_INS.get(func, func.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise RuntimeError(f"record: this call of {func} is none of Ferrule's ops, so it cannot be replayed")
        return result


@contextmanager
def record() -> Iterator[Recording]:
    """Ferrule's ops in the block are checked and kept, and do not run: their results have no values before a replay.

    Views are free, and PyTorch's `+`, `*`, casts and embeddings of floats become Ferrule's. Any other op raises.
    """
    if is_recording():
        raise RuntimeError("record: another recording is in progress on this thread")
    recording = Recording()
    with recording_into(recording._handle), torch.no_grad(), _Watcher(recording._storages):
        yield recording
    recording._is_whole = True
