"""Loads a model and its tokenizer, from a GGUF file or a checkpoint."""

import os
import warnings
from typing import Any

import torch

from ferrule.gguf.architectures import architecture_of
from ferrule.gguf.reader import GgufFile, read_gguf
from ferrule.gguf.tokenizer import build_tokenizer, has_tokenizer
from ferrule.progress import Progress
from ferrule.runtime.devices import choose_device, default_dtype
from ferrule.runtime.quant_type import QuantTypeLike
from ferrule.transformers.accelerate import fuse_modules
from ferrule.transformers.loading.checkpoint import load_checkpoint
from ferrule.transformers.loading.gguf_model import build_model, build_mtp_block
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.sources import find_gguf
from ferrule.transformers.modules.mtp import MtpBlock, attach_mtp_block
from ferrule.transformers.quantize import block_type, warn_if_unmet
from ferrule.transformers.templates.chat_templates import limit_chat_templates

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def _choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None or dtype == "auto":
        return default_dtype(device)
    for name, known in _DTYPES.items():
        if dtype in (name, known):
            return known
    raise ValueError(f"load: dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")


def _load_gguf(file: GgufFile, placement: Placement, progress: Progress) -> tuple[Any, Any, MtpBlock | None]:
    architecture_of(file)  # What is refused is refused before the long part.
    tokenizer = build_tokenizer(file.metadata) if has_tokenizer(file.metadata) else None
    return build_model(file, placement, progress), tokenizer, build_mtp_block(file, placement)


def load(
    name: str,
    gguf_file: str | None,
    quantize: QuantTypeLike | None,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    cpu_experts: int | None,
    progress: Progress,
) -> tuple[Any, Any]:
    if cpu_experts is not None and (type(cpu_experts) is not int or cpu_experts < 0):
        raise ValueError(f"load: cpu_experts must be a number of layers, or None, got {cpu_experts!r}")
    target = choose_device(device)
    placement = Placement(
        target, _choose_dtype(dtype, target), None if quantize is None else block_type("load", quantize), cpu_experts
    )
    name = os.path.expanduser(name)
    path = find_gguf(name, gguf_file)
    file = None if path is None else read_gguf(path)
    try:
        model, tokenizer, block = (
            _load_gguf(file, placement, progress) if file else load_checkpoint(name, placement, progress)
        )
    except ValueError as error:
        raise ValueError(f"load: {path or name}: {error}") from error
    if tokenizer is None:
        warnings.warn(f"{path} has no tokenizer, so load returns None for it", stacklevel=3)
    elif tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # Padded batches need one.
    fuse_modules(model)
    if block is not None:
        fuse_modules(block)
        attach_mtp_block(model, block)
    if placement.quantize is not None:
        warn_if_unmet("load", model, placement.quantize)
    return model, tokenizer if tokenizer is None else limit_chat_templates(tokenizer)
