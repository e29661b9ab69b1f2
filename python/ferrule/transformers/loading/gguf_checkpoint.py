"""A GGUF file as a Transformers model on the meta device, with the file's tensor for each of the model's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ferrule.gguf.architectures import architecture_of
from ferrule.gguf.architectures.architecture import Architecture
from ferrule.gguf.architectures.keys import for_class, read_config
from ferrule.gguf.architectures.settings import Config, Settings
from ferrule.gguf.architectures.towers import tower_config, tower_of
from ferrule.gguf.bindings import bind
from ferrule.gguf.checkpoint import CheckpointTensor, match_tensors
from ferrule.gguf.reader import GgufFile, GgufTensor
from ferrule.gguf.tokenizer import special_token_id
from ferrule.transformers.loading.skeleton import empty_model, fields_of, shapes_of, tensors_of
from ferrule.transformers.modules.experts import Part
from ferrule.transformers.modules.mtp import MtpBlock
from ferrule.transformers.quantize.targets import Target, find_targets

_TOKEN_ROLES = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_IMAGE_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TOWER = "model.visual."
_MTP_NAMES = {name: name for name in ("enorm", "hnorm", "eh_proj")}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    model: Any
    targets: list[Target]
    parts: dict[str, Part]
    """Where each tensor is among the model's."""
    tensors: Mapping[str, CheckpointTensor]
    """A layer's routed experts are stacks `[E, N, K]`, such as `mlp.experts.gate_proj.weight`. A tied `lm_head` is
    absent, and so is each bias that the file leaves out."""
    unread_keys: list[str]
    """The file's hyperparameters that the model's config does not reflect."""


def _config_class(model_type: str) -> Any:
    if model_type not in CONFIG_MAPPING_NAMES:
        raise ValueError(f"it needs the model type {model_type}, which the installed Transformers lacks")
    # Not `CONFIG_MAPPING`, in which libraries such as vLLM put classes of their own.
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])


def _read(file: GgufFile) -> tuple[Architecture, Config, list[str]]:
    architecture, settings = architecture_of(file), Settings(file)
    architecture.claims(settings)  # The keys that chose the architecture count as read.
    config = read_config(settings, architecture, fields_of(_config_class(architecture.model_types[0])))
    config |= {name: special_token_id(file.metadata, role, config["vocab_size"]) for name, role in _TOKEN_ROLES.items()}
    return architecture, config, settings.unread()


def _skeleton(model_type: str, fields: Config, dtype: torch.dtype) -> Any:
    kind = _config_class(model_type)
    try:
        return empty_model(kind(**fields), dtype, sees="vision_config" in fields)
    except Exception as error:  # Transformers has error classes of its own.
        raise ValueError(f"Transformers refuses its hyperparameters: {error}") from error


def _text_fields(architecture: Architecture, config: Config) -> Config:
    return for_class(config, fields_of(_config_class(architecture.model_types[0])))


def _fields_with_tower(file: GgufFile, text: Config, vision: Config) -> Config:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    ids = {
        name: tokens.index(token)
        for name, token in _IMAGE_TOKENS.items()
        if isinstance(tokens, list) and token in tokens
    }
    return ids | {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}


def _check_grouped_norms(model: Any) -> None:
    """Older releases of Transformers normalise all of Mamba 2's groups together."""
    for mixer in model.modules():
        norm = mixer._modules.get("norm") if vars(mixer).get("n_groups", 1) > 1 else None
        if norm is not None and vars(norm).keys().isdisjoint(("group_size", "n_groups")):
            raise ValueError("its Mamba layers have several groups, which need a newer Transformers")


def _describe(model: Any) -> tuple[list[Target], dict[str, Part], dict[str, torch.Size]]:
    targets = find_targets(model)
    parts = tensors_of(model, targets)
    return targets, parts, shapes_of(model, parts)


def _match(
    stored: Mapping[str, GgufTensor], architecture: Architecture, config: Config, shapes: dict[str, torch.Size]
) -> dict[str, CheckpointTensor]:
    return match_tensors(stored, bind(architecture, config, shapes), architecture.name, architecture.spare(config))


def as_checkpoint(file: GgufFile, dtype: torch.dtype = torch.float32, mmproj: GgufFile | None = None) -> Checkpoint:
    """Raises `ValueError` for a bad hyperparameter, and for a tensor that is missing, left over or misshapen."""
    architecture, config, unread = _read(file)
    model_type, fields = architecture.model_types[0], _text_fields(architecture, config)
    if mmproj is not None:
        tower = tower_of(mmproj, file)
        vision = tower_config(tower, mmproj)
        model_type, fields = tower.model_types[architecture.name], _fields_with_tower(file, fields, vision)
    model = _skeleton(model_type, fields, dtype)
    _check_grouped_norms(model)
    targets, parts, shapes = _describe(model)
    of_tower = {key: shapes.pop(key) for key in list(shapes) if key.startswith(_TOWER)}
    # Blocks after the model's own draft tokens for speculative decoding.
    drafts = tuple(f"blk.{i}." for i in range(config["num_hidden_layers"], Settings(file).count("block_count")))
    own = {name: each for name, each in file.tensors.items() if not name.startswith(drafts)}
    tensors = _match(own, architecture, config, shapes)
    if mmproj is not None:
        tensors |= _match(mmproj.tensors, tower.architecture(vision), vision, of_tower)
    return Checkpoint(model, targets, parts, tensors, unread)


def mtp_checkpoint(file: GgufFile, dtype: torch.dtype) -> Checkpoint | None:
    """The first multi-token prediction block. None if the file has none, or none that is whole."""
    architecture, config, _ = _read(file)
    stem = f"blk.{config['num_hidden_layers']}."
    block = {name.removeprefix(stem): each for name, each in file.tensors.items() if name.startswith(stem)}
    own = {f"blk.0.{name}": each for name, each in block.items() if not name.startswith("nextn.")}
    for name, stored in (_MTP_NAMES | {"output_norm": "shared_head_norm"}).items():
        if f"nextn.{stored}.weight" not in block:
            return None
        own[f"{name}.weight"] = block[f"nextn.{stored}.weight"]
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "first_k_dense_replace": 0}
    config |= {name: value for name, value in one_layer.items() if name in config}
    config |= {"mlp_layer_types": config["mlp_layer_types"][-1:]} if "mlp_layer_types" in config else {}
    try:
        model = MtpBlock(_skeleton(architecture.model_types[0], _text_fields(architecture, config), dtype).model)
        targets, parts, shapes = _describe(model)
        tensors = _match(own, replace(architecture, names=_MTP_NAMES | dict(architecture.names)), config, shapes)
    except (AttributeError, ValueError):
        return None
    return Checkpoint(model, targets, parts, tensors, [])
