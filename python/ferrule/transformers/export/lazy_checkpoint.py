"""A checkpoint's tensors, of which each is in memory only while it is used."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ferrule.gguf.reader import stamp_of
from ferrule.transformers.alignment import aligned
from ferrule.transformers.loading.hub import Hub


@dataclass(frozen=True)
class LazyTensor:
    """`from_pretrained` takes it as it does a slice of a safetensors file, whose pages would all stay mapped."""

    path: str
    key: str
    stamp: tuple[int, int]

    def __getitem__(self, index: object) -> Tensor:
        if stamp_of(Path(self.path).stat()) != self.stamp:
            raise OSError(f"{self.path} changed while it was being read")
        with safe_open(self.path, "pt") as file:
            return aligned(file.get_tensor(self.key))


def weight_files(name: str, hub: Hub) -> list[str]:
    """Empty if the checkpoint is not in safetensors."""

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub.options)

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    index = find(SAFE_WEIGHTS_INDEX_NAME)
    files = json.loads(Path(index).read_bytes())["weight_map"].values() if index else ()
    return [cached_file(name, file, **hub.options) for file in sorted(set(files))]


def lazy_tensors(paths: list[str]) -> tuple[dict[str, LazyTensor], torch.dtype]:
    """And the narrowest dtype that holds all the matrices."""
    tensors: dict[str, LazyTensor] = {}
    dtypes: set[str] = set()
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                keys = file.keys()
                dtypes |= {each.get_dtype() for each in map(file.get_slice, keys) if len(each.get_shape()) > 1}
        except SafetensorError as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
        tensors |= {key: LazyTensor(path, key, stamp_of(Path(path).stat())) for key in keys}
    halves = {"BF16": torch.bfloat16, "F16": torch.float16}
    return tensors, halves.get(dtypes.pop(), torch.float32) if len(dtypes) == 1 else torch.float32
