"""The architectures with Gated DeltaNet layers. Qwen3.6 is Qwen3.5's classes with other weights."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ferrule.gguf.architectures.architecture import Architecture, Config, Shapes
from ferrule.gguf.architectures.decoder import (
    MOE_MODULES,
    attention_shapes,
    decoder_config,
    experts_config,
    experts_shapes,
    head_norm_shapes,
    linear_shapes,
    mlp_shapes,
    norm_shapes,
)
from ferrule.gguf.architectures.rope import rope_parameters
from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.reader import GgufTensor
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType

_MODULES = MOE_MODULES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_TENSORS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}


def _layer_types(settings: Settings, layers: int) -> list[str]:
    recurrent = settings.get("attention.recurrent_layers")
    interval = settings.count("full_attention_interval", 4)
    if recurrent is None:
        recurrent = [(index + 1) % interval != 0 for index in range(layers)]
    else:
        recurrent = settings.flags("attention.recurrent_layers", layers)
    return ["linear_attention" if each else "full_attention" for each in recurrent]


def _dense_config(settings: Settings) -> Config:
    config = decoder_config(settings, rotates_whole_heads=False)
    head_size = config["head_dim"]
    rotated = settings.count("rope.dimension_count", head_size)
    if rotated % 2 != 0 or rotated > head_size or int(head_size * (rotated / head_size)) != rotated:
        raise settings.refusal("rope.dimension_count", f"even, and a simple share of the head size, {head_size}")
    config["rope_parameters"] = rope_parameters(settings, rotated) | {"partial_rotary_factor": rotated / head_size}
    if (sections := settings.get("rope.dimension_sections")) is not None:
        if not isinstance(sections, list) or len(sections) < 3 or any(type(each) is not int for each in sections):
            raise settings.refusal("rope.dimension_sections", "a list of at least three whole numbers")
        config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    key_heads, value_heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
    if value_heads % key_heads != 0:
        raise settings.refusal("ssm.group_count", f"a divisor of the {value_heads} value heads")
    if settings.count("ssm.inner_size") % value_heads != 0:
        raise settings.refusal("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    return config | {
        "layer_types": _layer_types(settings, config["num_hidden_layers"]),
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _sparse_config(settings: Settings) -> Config:
    experts, fields = experts_config(settings)
    config = _dense_config(settings) | fields
    shared = settings.count("expert_shared_feed_forward_length", config.pop("intermediate_size"))
    return config | {"num_experts": experts, "shared_expert_intermediate_size": shared}


def _deltanet_shapes(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "ssm_norm.weight": (config["linear_value_head_dim"],),
        "ssm_out.weight": (hidden, values),
        "attn_qkv.weight": (channels, hidden),
        "attn_gate.weight": (values, hidden),
        "ssm_beta.weight": (heads, hidden),
        "ssm_alpha.weight": (heads, hidden),
    }


def _shapes(config: Config, layer: int) -> Shapes:
    if config["layer_types"][layer] == "linear_attention":
        shapes = _deltanet_shapes(config)
    else:
        shapes = attention_shapes(config, is_gated=True) | head_norm_shapes(config)
    if "num_experts" in config:
        shapes |= experts_shapes(config, config["num_experts"])
        shapes |= mlp_shapes(config, config["shared_expert_intermediate_size"], "_shexp")
        shapes |= linear_shapes("ffn_gate_inp_shexp", 1, config["hidden_size"])
    else:
        shapes |= mlp_shapes(config)
    return shapes | norm_shapes(config, "attn_norm", "post_attention_norm")


def _log_of_decay_rate(tensor: GgufTensor) -> Tensor:
    rate = -dequantize(tensor.read(), tensor.qtype)
    if not (rate >= 0).all():
        raise ValueError(f"tensor {tensor.name} must hold no value above 0, got {-rate.min().item()}")
    return rate.log()


def _as_in_model(tensors: Mapping[str, GgufTensor]) -> dict[str, GgufTensor]:
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".ssm_a"):
            result[name] = GgufTensor(name, QuantType.F32, tensor.shape, _log_of_decay_rate(tensor))
        elif name.endswith((".ssm_conv1d.weight", ".ffn_gate_inp_shexp.weight", ".ssm_dt.bias")):
            values = dequantize(tensor.read(), tensor.qtype)
            # A file may leave out an axis of size 1.
            values = values.unsqueeze(-2) if name.endswith("weight") and 1 not in values.shape[-2:-1] else values
            result[name] = GgufTensor(name, QuantType.F32, values.shape, values)
    return result


def _by_key_head(data: Tensor, axis: int, config: Config) -> Tensor:
    """In the file value head h belongs to key head h % H. In the model, a key head's value heads are neighbours."""
    heads = config["linear_num_value_heads"] // config["linear_num_key_heads"], config["linear_num_key_heads"]
    return data.unflatten(axis, (*heads, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)


def _with_value_heads_by_key_head(tensor: GgufTensor, config: Config) -> Tensor:
    kind, data = tensor.name.removesuffix(".weight").split(".", 2)[-1], tensor.read()
    if config["linear_num_value_heads"] == config["linear_num_key_heads"]:
        return data
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", *_TENSORS):
        return _by_key_head(data, 0, config)
    if kind in ("attn_qkv", "ssm_conv1d"):
        q_and_k = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return torch.cat([data[:q_and_k], _by_key_head(data[q_and_k:], 0, config)])
    if kind == "ssm_out" and _tiling(tensor, config) is None:
        return _by_key_head(data, 1, config)
    return data


def _tiling(tensor: GgufTensor, config: Config) -> tuple[int, int] | None:
    """Where the blocks of `ssm_out` span value heads, its columns must stay in the file's order."""
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    is_reordered = tensor.name.endswith(".ssm_out.weight") and config["linear_num_value_heads"] != key_heads
    return (key_heads, size) if is_reordered and size % tensor.qtype.block_size != 0 else None


QWEN3_5 = Architecture(
    "qwen35",
    ("qwen3_5_text", "qwen3_5"),
    _dense_config,
    _shapes,
    _MODULES,
    layer_tensors=_TENSORS,
    offset_norms=("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm"),
    rearrange=_as_in_model,
    reorder=_with_value_heads_by_key_head,
    tiling=_tiling,
)
QWEN3_5_MOE = replace(QWEN3_5, name="qwen35moe", model_types=("qwen3_5_moe_text", "qwen3_5_moe"), config=_sparse_config)
