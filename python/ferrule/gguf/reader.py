"""GGUF files as metadata and mapped tensors."""

import errno
import mmap
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ferrule._library import query
from ferrule.quant_type import QuantType

# Without it, Linux refuses a copy-on-write mapping of a file larger than memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    qtype: QuantType
    shape: torch.Size
    """In values, in PyTorch's order."""
    data: Tensor = field(repr=False)
    """uint8 `[..., row_bytes]` for block types, else the numbers. Writing to it never changes the file."""
    _mapping: mmap.mmap | None = field(default=None, repr=False)
    _offset: int = field(default=0, repr=False)

    def _release_pages(self) -> None:
        """Gives the memory back until `data` is next read. Writes to it, and to its neighbours' edges, are lost."""
        if self._mapping is None:
            return
        start = self._offset - self._offset % mmap.PAGESIZE
        self._mapping.madvise(mmap.MADV_DONTNEED, start, self._offset + self.data.nbytes - start)


@dataclass(frozen=True, eq=False)
class GgufFile:
    paths: list[str]
    """Its shards, in order."""
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, GgufTensor] = field(repr=False)


def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_WRITE)


def _tensor(entry: dict[str, Any], mapping: mmap.mmap) -> GgufTensor:
    dtype = getattr(torch, entry["dtype"])
    if entry["bytes"] == 0:
        data = torch.empty(entry["data_shape"], dtype=dtype, device="cpu")
    else:
        raw = torch.frombuffer(mapping, dtype=torch.uint8, count=entry["bytes"], offset=entry["offset"])
        aligned = raw if entry["offset"] % dtype.itemsize == 0 else raw.clone()
        data = aligned.view(dtype).view(entry["data_shape"])
    return GgufTensor(
        entry["name"], QuantType(entry["qtype"]), torch.Size(entry["shape"]), data, mapping, entry["offset"]
    )


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Maps a GGUF file, or a split model from the path of any shard. No tensor is read until it is used.

    Raises `OSError` for a file that cannot be opened, and `ValueError` for one that is not valid.
    """
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"read_gguf: path must have no null byte, got {path!r}")
    file = query("read_gguf", encoded)
    if "error" in file:
        if not file["unreadable"]:
            raise ValueError(file["error"])
        raise (FileNotFoundError if file["error"].endswith(os.strerror(errno.ENOENT)) else OSError)(file["error"])
    mappings = [_map(shard) for shard in file["paths"]]
    tensors = {entry["name"]: _tensor(entry, mappings[entry["shard"]]) for entry in file["tensors"]}
    return GgufFile(file["paths"], file["metadata"], tensors)
