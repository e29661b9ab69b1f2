"""Finds a model's files, and chooses where it runs."""

import os
import re
import warnings
from typing import Any

import torch
from huggingface_hub import hf_hub_download

from ferrule.gguf.reader import read_gguf
from ferrule.gguf.tokenizer import build_tokenizer, has_tokenizer
from ferrule.progress import Progress
from ferrule.quant_type import QuantTypeLike
from ferrule.runtime import choose_device, default_dtype
from ferrule.transformers.checkpoint import load_checkpoint
from ferrule.transformers.gguf_model import build_model
from ferrule.transformers.placement import Placement
from ferrule.transformers.quantizing import block_type
from ferrule.transformers.replace import fuse_modules, guard_saving

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def _choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None or dtype == "auto":
        return default_dtype(device)
    for name, known in _DTYPES.items():
        if dtype in (name, known):
            return known
    raise ValueError(f"load: dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")


def _download(repository: str, file_name: str) -> str:
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file_name):
        for number in range(1, int(split[2]) + 1):
            hf_hub_download(repository, f"{split[1]}-{number:05}-of-{split[2]}.gguf")
    return hf_hub_download(repository, file_name)


def find_gguf(name: str, gguf_file: str | None) -> str | None:
    """The path of the GGUF file that is meant, or None for a stock checkpoint."""
    if os.path.isdir(name):
        if gguf_file is not None:
            return os.path.join(name, gguf_file)
        if not os.path.exists(os.path.join(name, "config.json")):
            raise FileNotFoundError(f"load: the folder {name} has no config.json; name a .gguf file or a checkpoint")
        return None
    if os.path.exists(name) or name.lower().endswith(".gguf"):
        return name
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise FileNotFoundError(f"load: there is no file or folder {name}, and it is no Hub id")
    return None if gguf_file is None else _download(name, gguf_file)


def load(
    name: str,
    gguf_file: str | None,
    quantize: QuantTypeLike | None,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    progress: Progress,
) -> tuple[Any, Any]:
    target = choose_device(device)
    placement = Placement(
        target, _choose_dtype(dtype, target), None if quantize is None else block_type("load", quantize)
    )
    path = find_gguf(name, gguf_file)
    file = None if path is None else read_gguf(path)
    try:
        if file is None:
            model, tokenizer = load_checkpoint(name, placement, progress)
        else:
            model = build_model(file, placement, progress)
            tokenizer = build_tokenizer(file.metadata) if has_tokenizer(file.metadata) else None
    except ValueError as error:
        raise ValueError(f"load: {path or name}: {error}") from error
    if tokenizer is None:
        warnings.warn(f"{path} has no tokenizer, so load returns None for it", stacklevel=3)
    elif tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # Padded batches need one.
    fuse_modules(model)
    guard_saving(model)
    return model, tokenizer
