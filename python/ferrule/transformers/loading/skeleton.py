"""A model on the meta device, as the one description of its tensors."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from ferrule.transformers.modules.experts import Part
from ferrule.transformers.quantize.targets import Target


def fields_of(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


def empty_model(config: Any, dtype: torch.dtype, *, sees: bool = False) -> Any:
    """With `sees`, it has its image tower, even if there is a class for the text model alone."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not sees
    kind = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    # In older releases of Transformers, the default attention ignores a cap on the scores.
    attention = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    with torch.device("meta"):
        return kind.from_config(config, dtype=dtype, **attention)


def tensors_of(model: Any, targets: list[Target]) -> dict[str, Part]:
    """By the keys that they have once the targets are packed. A tied tensor comes once."""
    tied = getattr(model, "all_tied_weights_keys", {})
    parts = {key: Part(key) for key in model.state_dict() if key not in tied}
    for target in targets:
        for name, part in target.parts.items():
            if (weight := target.path + part.parameter) in tied:
                continue
            parts.pop(weight, None)
            parts[target.key(name)] = Part(weight, part.view)
            if getattr(target.module, "has_bias", False) and target.packed_class is not None:
                parts.pop(f"{weight}_bias", None)
                parts[f"{target.path}{name}.bias"] = Part(f"{weight}_bias", part.view)
    return parts


def shapes_of(model: nn.Module, parts: dict[str, Part]) -> dict[str, torch.Size]:
    state = model.state_dict()
    return {key: part.view(state[part.parameter]).shape for key, part in parts.items()}


def _with_owners(module: nn.Module, owner: Any = None) -> Iterator[tuple[nn.Module, Any]]:
    owner = module if isinstance(module, PreTrainedModel) else owner
    yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


def restore_buffers(model: nn.Module) -> None:
    """Computes those that follow from the config, such as the rotary frequencies. Parameters must not be loaded yet."""
    holders = {}
    for path, module in model.named_modules():
        for name in module._non_persistent_buffers_set:
            if (like := module._buffers[name]) is not None:
                unset = math.nan if like.is_floating_point() else 0
                module._buffers[name] = torch.full(like.shape, unset, dtype=like.dtype, device="cpu")
                holders[f"{path}.{name}"] = module, name
    # Transformers skips what it has loaded. To initialise a meta tensor would import its compiler.
    for parameter in model.parameters():
        vars(parameter)["_is_hf_initialized"] = True
    wanted = {module for module, _ in holders.values()}
    with torch.no_grad():
        for module, owner in _with_owners(model):
            if owner is not None and (module in wanted or module is owner):  # A model may fill its layers' buffers.
                owner._init_weights(module)
    if left := [key for key, (module, name) in holders.items() if getattr(module, name).isnan().any()]:
        raise ValueError(f"Transformers does not compute the buffer {left[0]} from the config")
