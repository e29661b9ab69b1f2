"""GGUF files as metadata and mapped tensors."""

import ctypes
import mmap
import os
import re
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.library import query
from ferrule.runtime.quant_type import QuantType

# Without it, Linux refuses a copy-on-write mapping of a file larger than memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    """It changes when the file is written."""
    return status.st_size, status.st_mtime_ns


class _Shard:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = stamp_of(os.fstat(self._descriptor))
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self.mapping = mmap.mmap(self._descriptor, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE, protection)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))

    def read(self, view: Tensor) -> Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        # From the heap, freed copies would stay resident between the packed weights.
        pages = mmap.mmap(-1, span * view.itemsize, mmap.MAP_PRIVATE)
        left, offset = memoryview(pages), view.data_ptr() - self._address
        while left and (count := os.preadv(self._descriptor, [left], offset)):
            left, offset = left[count:], offset + count
        if left or stamp_of(os.fstat(self._descriptor)) != self._stamp:
            raise OSError(f"{self._path} changed while it was being read")
        return torch.frombuffer(pages, dtype=view.dtype).as_strided(view.shape, view.stride())


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    qtype: QuantType
    shape: torch.Size
    """In values, in PyTorch's order."""
    data: Tensor = field(repr=False)
    """uint8 `[..., row_bytes]` for block types, else the numbers. Writing to it never changes the file."""
    _shard: _Shard | None = field(default=None, repr=False)

    def read(self) -> Tensor:
        """`data` as the file has it, in memory of its own. Raises `OSError` if the file has changed.

        Reading `data` itself from a file that has been cut ends the process with SIGBUS.
        """
        return self.data if self._shard is None else self._shard.read(self.data)


@dataclass(frozen=True, eq=False)
class GgufFile:
    paths: list[str]
    """Its shards, in order."""
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, GgufTensor] = field(repr=False)


def _tensor(entry: dict[str, Any], shard: _Shard) -> GgufTensor:
    dtype = getattr(torch, entry["dtype"])
    form = entry["name"], QuantType(entry["qtype"]), torch.Size(entry["shape"])
    if entry["bytes"] == 0:
        return GgufTensor(*form, torch.empty(entry["data_shape"], dtype=dtype, device="cpu"))
    raw = torch.frombuffer(shard.mapping, dtype=torch.uint8, count=entry["bytes"], offset=entry["offset"])
    if entry["offset"] % dtype.itemsize != 0:
        return GgufTensor(*form, shard.read(raw).view(dtype).view(entry["data_shape"]))
    return GgufTensor(*form, raw.view(dtype).view(entry["data_shape"]), shard)


def shards_of(path: str) -> list[str]:
    """The names of a model's files, from that of any one."""
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path):
        return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)] or [path]
    return [path]


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Maps a GGUF file, or a split model from the path of any shard. No tensor is read until it is used.

    Raises `OSError` for a file that cannot be opened, and `ValueError` for one that is not valid.
    """
    encoded = os.fsencode(os.path.expanduser(path))
    if b"\0" in encoded:
        raise ValueError(f"read_gguf: path must have no null byte, got {path!r}")
    file = query("read_gguf", encoded)
    if "error" in file:
        if not file["unreadable"]:
            raise ValueError(file["error"])
        is_there = os.path.exists(encoded) and all(map(os.path.exists, shards_of(os.fsdecode(encoded))))
        raise (OSError if is_there else FileNotFoundError)(file["error"])
    shards = [_Shard(shard) for shard in file["paths"]]
    tensors = {entry["name"]: _tensor(entry, shards[entry["shard"]]) for entry in file["tensors"]}
    return GgufFile(file["paths"], file["metadata"], tensors)
