"""What a GGUF file must say of a model, and the check that it would be read as the same model."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ferrule.gguf.architectures import ARCHITECTURES
from ferrule.gguf.architectures.architecture import Architecture
from ferrule.gguf.architectures.keys import for_class, read_config, with_usual_names, write_keys
from ferrule.gguf.architectures.settings import Config, Keys, Settings
from ferrule.gguf.reader import GgufFile, GgufTensor
from ferrule.runtime.quant_type import QuantType
from ferrule.transformers.loading.skeleton import fields_of

# Fields that act only in training or initialisation, choose among kernels, or follow from others or from shapes.
_INERT = re.compile(
    r".*(dropout|pdrop|initializer|_token_id|loss|jitter|output_router|in_fp32|chunk_size$(?<!attention_chunk_size)).*"
    r"|use_cache|pretraining_tp|summary_.*|num_logits_to_keep|reorder_and_upcast_attn|slow_but_exact|is_decoder"
    r"|time_step_(min|max|floor|scale|init_scheme)|rescale_prenorm_residual|use_mamba.*|use_associative_scan"
    r"|use_sliding_window|max_window_layers|sliding_window_pattern|no_rope_layer_interval|global_attn_every_n_layers"
    r"|block_.*|intermediate_size|full_attn_idxs|num_nextn_predict_layers|mtp_.*|moe_shared_expert_overlap|mamba_ssm_cache_dtype"
    r"|enable_moe_fp32_combine|altup_coef_clip|tie_word_embeddings|rope_parameters|dtype|transformers_version"
)
_OF_EXPERTS = re.compile(r".*(expert|moe|topk|top_k|n_group$|routed).*")
_WINDOWED = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def choose_architecture(model_type: str, has_experts: bool) -> Architecture:
    if not (fitting := [each for each in ARCHITECTURES if model_type in each.model_types]):
        raise ValueError(f"Ferrule writes no GGUF files for the model type {model_type}")
    return min(fitting, key=lambda each: ("num_experts" in each.fixed) == has_experts)


def _within_window(config: Config, architecture: Architecture) -> Config:
    """Where llama.cpp knows no window, the context ends with it. Up to there, it hides nothing."""
    kinds, window = config.get("layer_types"), config.get("sliding_window")
    if "sliding_window" not in architecture.fixed or not window or (kinds and "sliding_attention" not in kinds):
        return config
    config = config | {
        "sliding_window": None,
        "max_position_embeddings": min(window, config["max_position_embeddings"]),
    }
    return config | ({"layer_types": ["full_attention"] * len(kinds)} if kinds else {})


def config_for(text_config: Any, architecture: Architecture) -> Config:
    fields = text_config.to_dict() | {"num_hidden_layers": text_config.num_hidden_layers}  # It may be a property.
    return _within_window(with_usual_names(fields), architecture)


def keys_for(text_config: Any, architecture: Architecture) -> Keys:
    return write_keys(config_for(text_config, architecture), architecture, fields_of(type(text_config)))


def _is_same(own: Any, read: Any) -> bool:
    if isinstance(own, float) and isinstance(read, int | float):
        return math.isclose(own, read, rel_tol=1e-6)
    if isinstance(own, list | tuple) and isinstance(read, list | tuple):
        return len(own) == len(read) and all(map(_is_same, own, read))
    if isinstance(own, dict) and isinstance(read, dict):
        return all(_INERT.fullmatch(str(name)) or _is_same(value, read.get(name)) for name, value in own.items())
    # llama.cpp has one GELU.
    return own == read or (not own and not read) or all(str(each).startswith("gelu") for each in (own, read))


def _differences(own: Config, read: Config, names: set[str], has_experts: bool) -> list[str]:
    kinds = own.get("layer_types")
    unused = {field for kind, field in _WINDOWED.items() if kinds and kind not in kinds}
    names = {name for name in names - unused if has_experts or not _OF_EXPERTS.fullmatch(name)}
    # The class computes a size that is None.
    compared = (name for name in sorted(names) if own.get(name) is not None or "_logit_" in name or "window" in name)
    return [name for name in compared if not _INERT.fullmatch(name) and not _is_same(own.get(name), read.get(name))]


def _rotations(rotary: Any, config: Any) -> list[Any]:
    with torch.device("cpu"):
        module = type(rotary)(config)
    scalings = [value for name, value in sorted(vars(module).items()) if name.endswith("attention_scaling")]
    return [each.tolist() for _, each in sorted(module.named_buffers())] + [float(each) for each in scalings]


def check_read_back(model: Any, architecture: Architecture, keys: Keys, shapes: Mapping[str, torch.Size]) -> None:
    """Raises `ValueError` if the model has a setting that the file would lose."""
    text = model.config.get_text_config()
    tensors = {name: GgufTensor(name, QuantType.F32, shape, torch.empty(0)) for name, shape in shapes.items()}
    tensors |= {
        name: GgufTensor(name, QuantType.F32, each.shape, each)
        for name, each in keys.items()
        if isinstance(each, Tensor)
    }
    metadata = {f"{architecture.name}.{name}": value for name, value in keys.items()}
    settings = Settings(GgufFile([], metadata | {"general.architecture": architecture.name}, tensors))
    fields = fields_of(type(text))
    read = type(text)(**for_class(read_config(settings, architecture, fields), fields))

    own, found = config_for(text, architecture), with_usual_names(read.to_dict())
    names = fields - fields_of(PreTrainedConfig) | {"per_layer_config"}
    if lost := _differences(own, found, names, any("_exps" in name for name in shapes)):
        raise ValueError(
            f"a {architecture.name} file cannot hold its {lost[0]} of {own.get(lost[0])!r:.80}: "
            f"llama.cpp would take {found.get(lost[0])!r:.80}"
        )
    if (rotary := getattr(model.get_decoder(), "rotary_emb", None)) is not None:
        is_fixed = "dynamic" not in str(own["rope_parameters"])
        if not is_fixed or not _is_same(_rotations(rotary, text), _rotations(rotary, read)):
            raise ValueError(
                f"a {architecture.name} file cannot hold its rope_parameters, {own['rope_parameters']!r:.200}"
            )
