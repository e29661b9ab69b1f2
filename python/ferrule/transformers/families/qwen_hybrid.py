"""The families with Gated DeltaNet layers. Qwen3.6 is Qwen3.5's classes with other weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.reader import GgufTensor
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType
from ferrule.transformers.families.family import MOE_MODULES, Family, GgufForm, decoder_config, experts_config
from ferrule.transformers.modules.quantized import TiledLinear
from ferrule.transformers.rope_settings import rope_parameters
from ferrule.transformers.settings import Settings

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


def _dense_config(settings: Settings) -> dict[str, Any]:
    config = decoder_config(settings, turns_whole_heads=False)
    head_size = config["head_dim"]
    turned = settings.count("rope.dimension_count", head_size)
    if turned % 2 != 0 or turned > head_size or int(head_size * (turned / head_size)) != turned:
        raise settings.refusal("rope.dimension_count", f"even, and a simple share of the head size, {head_size}")
    config["rope_parameters"] = rope_parameters(settings, turned) | {"partial_rotary_factor": turned / head_size}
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


def _sparse_config(settings: Settings) -> dict[str, Any]:
    experts, fields = experts_config(settings)
    config = _dense_config(settings) | fields
    shared = settings.count("expert_shared_feed_forward_length", config.pop("intermediate_size"))
    return config | {"num_experts": experts, "shared_expert_intermediate_size": shared}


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


def _by_key_head(data: Tensor, axis: int, config: Any) -> Tensor:
    """In the file value head h belongs to key head h % H. In the model, a key head's value heads are neighbours."""
    heads = config.linear_num_value_heads // config.linear_num_key_heads, config.linear_num_key_heads
    return data.unflatten(axis, (*heads, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)


def _with_value_heads_by_key_head(tensor: GgufTensor, config: Any) -> Tensor:
    kind, data = tensor.name.removesuffix(".weight").split(".", 2)[-1], tensor.read()
    if config.linear_num_value_heads == config.linear_num_key_heads:
        return data
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", *_TENSORS):
        return _by_key_head(data, 0, config)
    if kind in ("attn_qkv", "ssm_conv1d"):
        q_and_k = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([data[:q_and_k], _by_key_head(data[q_and_k:], 0, config)])
    if kind == "ssm_out" and not has_tiled_inputs(tensor, config):
        return _by_key_head(data, 1, config)
    return data


def has_tiled_inputs(tensor: GgufTensor, config: Any) -> bool:
    """Its blocks span value heads, so its columns must stay in the file's order."""
    return (
        tensor.name.endswith(".ssm_out.weight")
        and config.linear_num_value_heads != config.linear_num_key_heads
        and config.linear_value_head_dim % tensor.qtype.block_size != 0
    )


def _tile_inputs_of_wide_blocks(tensors: Mapping[str, GgufTensor], model: Any) -> None:
    for index, layer in enumerate(model.model.layers):
        tensor = tensors.get(f"blk.{index}.ssm_out.weight")
        if tensor is not None and has_tiled_inputs(tensor, model.config):
            net = layer.linear_attn
            net.out_proj = TiledLinear(net.out_proj, net.num_k_heads, net.head_v_dim)


_FORM = GgufForm(
    "qwen35",
    _dense_config,
    _MODULES,
    layer_tensors=_TENSORS,
    rearrange=_as_in_model,
    reorder=_with_value_heads_by_key_head,
    finish=_tile_inputs_of_wide_blocks,
)

QWEN3_NEXT = Family("qwen3_next", ("qwen3_next",), "Qwen3Next", norm_offset=1.0, is_hybrid=True)
QWEN3_5 = Family(
    "qwen3_5", ("qwen3_5_text", "qwen3_5"), "Qwen3_5", norm_offset=1.0, gguf=_FORM, is_hybrid=True, turns_by_axes=True
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    package="qwen3_5_moe",
    model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
    class_prefix="Qwen3_5Moe",
    gguf=replace(_FORM, architecture="qwen35moe", config=_sparse_config),
)
