"""The list of ops that a recording holds in C++: bindings/torch/recorder.cpp."""

import ctypes
import struct
import weakref
from collections.abc import Collection, Iterable, Sequence
from ctypes import c_bool, c_char_p, c_double, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ferrule.runtime.library import functions


def _bind(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)((f"ferrule_py_{name}", functions))


_new = _bind("new_recorder", c_void_p)
_delete = _bind("delete_recorder", None, c_void_p)
_append_foreign = _bind("append_foreign", c_char_p, c_void_p, c_char_p, c_int64, c_char_p, c_size_t, c_size_t, c_bool)
_optimize = _bind("optimize", c_char_p, c_void_p, c_char_p, c_size_t, c_size_t, c_void_p)
_list_ops = _bind("list_ops", c_char_p, c_void_p)
_setup_size = _bind("setup_size", c_size_t, c_void_p)
_has_device_graph = _bind("has_device_graph", c_bool, c_void_p)
_find_uses = _bind("find_uses", None, c_void_p, c_size_t, c_size_t, c_void_p)
_resume = _bind("resume", c_char_p, c_void_p, c_size_t)
_move_caches = _bind("move_caches", c_char_p, c_void_p, c_char_p, c_size_t, c_void_p)
_repeat = _bind("repeat", c_char_p, c_void_p, c_void_p, c_void_p, c_int64, c_double, c_void_p)


def place_of(tensor: Tensor) -> bytes:
    """A tensor's address and shape, which keep no memory alive."""
    return struct.pack("P4q", tensor.data_ptr(), *(*tensor.shape, 0, 0)[:4])


class ListedOp(NamedTuple):
    name: str
    backend: str
    kernels: str
    foreign_id: int | None


def _ranges(storages: Iterable[UntypedStorage]) -> bytes:
    bounds: list[int] = []
    for storage in storages:
        begin = storage.data_ptr()
        bounds += begin, begin + storage.nbytes()
    return struct.pack(f"{len(bounds)}P", *bounds)


def _raise_any(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


class OpList:
    def __init__(self) -> None:
        self.handle = _new()
        if self.handle is None:
            raise MemoryError("record: out of memory")
        weakref.finalize(self, _delete, self.handle).atexit = False

    def append_foreign(
        self,
        name: str,
        foreign_id: int,
        reads: Sequence[UntypedStorage],
        writes: Sequence[UntypedStorage],
        has_side_effects: bool,
    ) -> None:
        ranges = _ranges((*reads, *writes))
        _raise_any(
            _append_foreign(self.handle, name.encode(), foreign_id, ranges, len(reads), len(writes), has_side_effects)
        )

    def optimize(
        self, inputs: Collection[UntypedStorage], temporaries: Iterable[UntypedStorage]
    ) -> list[UntypedStorage]:
        """Returns the temporaries that no op uses any more."""
        ordered = sorted((each for each in temporaries if each.nbytes()), key=UntypedStorage.data_ptr)
        is_used = (c_bool * len(ordered))()
        _raise_any(_optimize(self.handle, _ranges((*inputs, *ordered)), len(inputs), len(ordered), is_used))
        return [storage for storage, used in zip(ordered, is_used, strict=True) if not used]

    def list_ops(self) -> list[ListedOp]:
        lines = _list_ops(self.handle)
        if lines is None:
            raise MemoryError("record: out of memory")
        rows = (line.split("\t") for line in lines.decode().splitlines())
        return [ListedOp(name, backend, kernels, int(id_) if id_ else None) for name, backend, kernels, id_ in rows]

    def setup_size(self) -> int:
        return _setup_size(self.handle)

    def has_device_graph(self) -> bool:
        return _has_device_graph(self.handle)

    def readers(self, storage: UntypedStorage, op_count: int) -> list[bool]:
        """Whether each op reads the storage."""
        reads = (c_bool * op_count)()
        _find_uses(self.handle, storage.data_ptr(), storage.data_ptr() + storage.nbytes(), reads)
        return list(reads)

    def resume(self, position: int) -> None:
        """Runs Ferrule's ops from there to the next foreign op, or to the end of the set-up part or of the list."""
        if (error := _resume(self.handle, position)) is not None:
            raise RuntimeError(error.decode())

    def move_caches(self, places: Sequence[bytes], tensors: Sequence[Tensor]) -> bool:
        moves = (old + place_of(new) + struct.pack("q", new.itemsize) for old, new in zip(places, tensors, strict=True))
        has_moved = c_bool()
        _raise_any(_move_caches(self.handle, b"".join(moves), len(tensors), ctypes.byref(has_moved)))
        return has_moved.value

    def repeat(self, other: "OpList", goes_on: Tensor, most: int, seconds: float) -> int:
        done = c_int64()
        _raise_any(_repeat(self.handle, other.handle, goes_on.data_ptr(), most, seconds, ctypes.byref(done)))
        return done.value
