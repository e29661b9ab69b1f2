"""Loads a model and its tokenizer, from a GGUF file or a checkpoint."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ferrule.gguf.architectures import architecture_of
from ferrule.gguf.reader import read_gguf
from ferrule.gguf.tokenizer import build_tokenizer, has_tokenizer
from ferrule.progress import Progress
from ferrule.runtime.devices import choose_device, default_dtype
from ferrule.runtime.quant_type import QuantTypeLike
from ferrule.transformers.accelerate import fuse_modules
from ferrule.transformers.loading.checkpoint import (
    check_config,
    is_saved_by_ferrule,
    load_checkpoint,
    read_config_fields,
)
from ferrule.transformers.loading.gguf_model import build_model, build_mtp_block
from ferrule.transformers.loading.hub import Hub
from ferrule.transformers.loading.mmproj import find_mmproj
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.sources import find_gguf
from ferrule.transformers.modules.mtp import attach_mtp_block
from ferrule.transformers.quantize import mix_of, warn_if_unmet
from ferrule.transformers.templates.chat_templates import limit_chat_templates

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def _choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None or dtype == "auto":
        return default_dtype(device)
    for name, known in _DTYPES.items():
        if dtype in (name, known):
            return known
    raise ValueError(f"load: dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")


def choose_placement(
    quantize: QuantTypeLike | None,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    cpu_experts: int | None,
) -> Placement:
    if cpu_experts is not None and (type(cpu_experts) is not int or cpu_experts < 0):
        raise ValueError(f"load: cpu_experts must be a number of layers, or None, got {cpu_experts!r}")
    target = choose_device(device)
    return Placement(
        target, _choose_dtype(dtype, target), None if quantize is None else mix_of("load", quantize), cpu_experts
    )


def _given_tokenizer(tokenizer: Any, hub: Hub) -> Any:
    if tokenizer is None or isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        raise TypeError(f"load: tokenizer must be a tokenizer, a Hub id or a path, got {type(tokenizer).__name__}")
    name = os.path.expanduser(tokenizer)
    if os.path.isfile(name):
        return build_tokenizer(read_gguf(name).metadata)
    return AutoTokenizer.from_pretrained(name, **replace(hub, revision=None).options)  # The revision is the model's.


def _read_gguf(
    name: str, path: str, tokenizer: Any, mmproj: str | bool | None, placement: Placement, hub: Hub, progress: Progress
) -> tuple[Any, Any, Any]:
    file = read_gguf(path)
    try:
        architecture_of(file)  # What is refused is refused before the long part.
        if tokenizer is None and has_tokenizer(file.metadata):
            tokenizer = build_tokenizer(file.metadata)
        model = build_model(file, placement, progress, find_mmproj(name, file, mmproj, hub))
        return model, tokenizer, build_mtp_block(file, placement)
    except ValueError as error:
        raise ValueError(f"load: {path}: {error}") from error


def _read_checkpoint(
    name: str, tokenizer: Any, placement: Placement, hub: Hub, progress: Progress
) -> tuple[Any, Any, Any]:
    try:
        fields, hub = read_config_fields(name, hub)
        check_config(fields, placement)
        # A model is saved without its tokenizer.
        is_alone = is_saved_by_ferrule(fields) and os.path.isdir(name) and not any(Path(name).glob("tokenizer*"))
        if tokenizer is None and not is_alone:
            tokenizer = AutoTokenizer.from_pretrained(name, **hub.options)
        model, block = load_checkpoint(name, fields, placement, hub, progress)
    except ValueError as error:
        raise ValueError(f"load: {name}: {error}") from error
    return model, tokenizer, block


def load(
    name: str,
    gguf_file: str | None,
    tokenizer: Any,
    mmproj: str | bool | None,
    placement: Placement,
    hub: Hub,
    progress: Progress,
) -> tuple[Any, Any]:
    name = os.path.expanduser(name)
    tokenizer = _given_tokenizer(tokenizer, hub)
    if (path := find_gguf(name, gguf_file, hub)) is not None:
        model, tokenizer, block = _read_gguf(name, path, tokenizer, mmproj, placement, hub, progress)
    elif mmproj:
        raise ValueError(f"load: mmproj is for a GGUF file, but {name} is a checkpoint")
    else:
        model, tokenizer, block = _read_checkpoint(name, tokenizer, placement, hub, progress)
    if tokenizer is None:
        warnings.warn(f"{path or name} has no tokenizer, so load returns None for it", stacklevel=3)
    elif tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # Padded batches need one.
    if path is not None and tokenizer is not None and model.generation_config.eos_token_id is None:
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    fuse_modules(model)
    if block is not None:
        fuse_modules(block)
        attach_mtp_block(model, block)
    if placement.quantize is not None:
        warn_if_unmet("load", model, placement.quantize)
    return model, tokenizer if tokenizer is None else limit_chat_templates(tokenizer)
