"""Writes a GGUF file whose tensors come one at a time, in any order."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.quant_type import QuantType, row_bytes_of

_ALIGNMENT = 32
Forms = Mapping[str, tuple[torch.Size, QuantType]]
Write = Callable[[str, int, Tensor], None]
"""Takes a tensor's name, and some of its bytes with their offset in it."""


def _add(header: Any, key: str, value: Any) -> None:
    """With the types that llama.cpp asks for."""
    if isinstance(value, list):
        header.add_array(key, value)
    else:
        kind = {bool: "bool", int: "uint32", float: "float32", str: "string"}[type(value)]
        getattr(header, f"add_{'int32' if key == 'general.sampling.top_k' else kind}")(key, value)


def _write_header(path: Path, metadata: Mapping[str, Any], forms: Forms) -> None:
    import gguf

    header = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            _add(header, key, value)
    for name, (shape, qtype) in forms.items():
        header.add_tensor_info(name, shape, None, row_bytes_of(shape.numel(), qtype), gguf.GGMLQuantizationType(qtype))  # type: ignore[arg-type]
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()


@contextmanager
def write_gguf(path: Path, metadata: Mapping[str, Any], forms: Forms) -> Iterator[Write]:
    """`path` is replaced only once all the bytes are on the disk."""
    left = {name: row_bytes_of(shape.numel(), qtype) for name, (shape, qtype) in forms.items()}
    path = path.resolve()  # A link stays one.
    if (size := sum(left.values())) > (free := shutil.disk_usage(path.parent).free):
        raise OSError(
            errno.ENOSPC, f"the file needs {size / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free", str(path)
        )
    with tempfile.TemporaryDirectory(prefix=".ferrule-", dir=path.parent) as folder:
        staged = Path(folder) / "partial"
        _write_header(staged, metadata, forms)
        starts, end = {}, staged.stat().st_size
        for name, count in left.items():
            starts[name] = end + -end % _ALIGNMENT
            end = starts[name] + count
        with staged.open("r+b") as file:

            def write(name: str, offset: int, data: Tensor) -> None:
                file.seek(starts[name] + offset)
                left[name] -= file.write(data.cpu().contiguous().flatten().view(torch.uint8).numpy().data)

            yield write
            if unwritten := [name for name, count in left.items() if count]:
                raise ValueError(f"the tensor {unwritten[0]} was not written whole")
            file.truncate(end + -end % _ALIGNMENT)
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, staged)
        staged.replace(path)
