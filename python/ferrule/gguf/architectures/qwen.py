"""Qwen. Qwen3.6 is Qwen3.5's classes with other weights."""

from dataclasses import replace

import torch
from torch import Tensor

from ferrule.gguf.architectures.architecture import Rule
from ferrule.gguf.architectures.layers import all_but_every, kinds_of
from ferrule.gguf.architectures.layouts import DECAY, SQUEEZED, Layout, indices
from ferrule.gguf.architectures.llama import DECODER, NO_WINDOW, PARTLY_ROTATED
from ferrule.gguf.architectures.rope import sections
from ferrule.gguf.architectures.settings import Config, Keys, Settings

_RECURRENT = "attention.recurrent_layers"


def _read_deltanet(settings: Settings, config: Config) -> Config:
    layers, value_heads = config["num_hidden_layers"], config["num_heads"]
    if value_heads % config["n_groups"] != 0:
        raise settings.refusal("ssm.group_count", f"a divisor of the {value_heads} value heads")
    if settings.count("ssm.inner_size") % value_heads != 0:
        raise settings.refusal("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    recurrent = all_but_every(settings.count("full_attention_interval", 4), layers)
    if settings.get(_RECURRENT) is not None:
        recurrent = settings.flags(_RECURRENT, layers)
    return {
        "layer_types": kinds_of(recurrent, "linear_attention"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
    }


def _write_deltanet(config: Config) -> Keys:
    recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
    return {
        "ssm.inner_size": config["num_heads"] * config["linear_value_head_dim"],
        "full_attention_interval": [*recurrent, False].index(False) + 1,
        _RECURRENT: recurrent,
    }


def _tiled_heads(count: int, config: Config) -> Tensor:
    """In the file value head h belongs to key head h % H. In the model, a key head's value heads are neighbours."""
    key_heads = config["n_groups"]
    return indices(count).view(key_heads, config["num_heads"] // key_heads, -1).transpose(0, 1).flatten()


def _key_width(config: Config) -> int:
    """Of q and k together."""
    return 2 * config["n_groups"] * config["state_size"]


def _tiled_after_keys(count: int, config: Config) -> Tensor:
    first = _key_width(config)
    return torch.cat([indices(first), first + _tiled_heads(count - first, config)])


def _q_k_v_then_z(count: int, config: Config) -> Tensor:
    """The model has all four for one key head, and then for the next."""
    heads, size = indices(count).view(config["n_groups"], -1), config["state_size"]
    return torch.cat([each.flatten() for each in heads.split([size, size, *[heads.shape[1] // 2 - size] * 2], 1)])


def _without_z(values: Tensor, config: Config) -> dict[str, Tensor]:
    first = (len(values) + _key_width(config)) // 2
    return {"attn_qkv": values[:first], "attn_gate": values[first:]}


_NORMALISED = {"norm_topk_prob": True}
_QWEN2 = DECODER.but("qwen2", "qwen2", fixed=NO_WINDOW)
_QWEN3_MOE = _QWEN2.but("qwen3moe", "qwen3_moe", fixed=_NORMALISED)
_HYBRID = PARTLY_ROTATED.but(
    "",
    rules=(Rule(_read_deltanet, _write_deltanet),),
    offsets_norms=True,
    names={"post_attention_layernorm": "post_attention_norm"},
)
_QWEN3_5 = _HYBRID.but(
    "qwen35",
    "qwen3_5_text",
    rules=(sections((11, 11, 10)),),
    layouts={
        **dict.fromkeys(("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"), Layout(rows=_tiled_heads)),
        "ssm_a": replace(DECAY, rows=_tiled_heads),
        "attn_qkv": Layout(rows=_tiled_after_keys),
        "ssm_conv1d": replace(SQUEEZED, rows=_tiled_after_keys),
        "ssm_out": Layout(
            columns=_tiled_heads, column_tiles=lambda config: (config["n_groups"], config["linear_value_head_dim"])
        ),
    },
)
# For text alone, M-RoPE is the usual rotary embedding. So without its tower, such a file is a model of the plain class.
_SEES = {"rules": (sections((24, 20, 20)),), "redundant": ("n_deepstack_layers",)}

ARCHITECTURES = (
    _QWEN2,
    _QWEN2.but("qwen3", "qwen3"),
    _QWEN2.but("qwen2moe", "qwen2_moe", fixed={"norm_topk_prob": False}),
    _QWEN3_MOE,
    _HYBRID.but(
        "qwen3next", "qwen3_next", fixed=_NORMALISED, layouts={"ssm_in": Layout(rows=_q_k_v_then_z, cut=_without_z)}
    ),
    _QWEN3_5,
    _QWEN3_5.but("qwen35moe", "qwen3_5_moe_text"),
    _QWEN2.but("qwen2vl", "qwen2", "qwen2_vl_text", "qwen2_5_vl_text", rules=(sections((16, 24, 24)),)),
    _QWEN2.but("qwen3vl", "qwen3", "qwen3_vl_text", **_SEES),
    _QWEN3_MOE.but("qwen3vlmoe", "qwen3_moe", "qwen3_vl_moe_text", **_SEES),
)
