"""Gemma."""

import math
from statistics import NormalDist
from typing import Any

import torch

from ferrule.gguf.architectures.architecture import Architecture, Rule
from ferrule.gguf.architectures.layers import KEY_HEADS, PATTERN, sliding_layers
from ferrule.gguf.architectures.llama import DECODER, has_experts
from ferrule.gguf.architectures.rope import ROPE_DIVISORS, divisors_of, local_rope, rope_base
from ferrule.gguf.architectures.settings import Config, Keys, Settings

_WIDTH = "feed_forward_length"
_SPARSITY = "activation_sparsity_scale"
_SHARING = "attention.shared_kv_layers"
_NOT_ROTATED = 1e30  # As a divisor of a frequency.
_OWN_CACHES_OF_3N = 20


def _query_scale(layers_of_27b: int) -> Rule:
    """GGUF stores none. The 27B model, the only one of its depth, takes it from the width."""

    def read(settings: Settings, config: Config) -> Config:
        per_head = config["hidden_size"] // config["num_attention_heads"]
        is_27b = config["num_hidden_layers"] == layers_of_27b
        return {"query_pre_attn_scalar": per_head if is_27b else config["head_dim"]}

    return Rule(read)


def _rows_of(settings: Settings, name: str, default: int) -> int:
    tensor = settings.file.tensors.get(name)
    return tensor.shape[0] if tensor and tensor.shape else default


def _keys_of_sharing_layers(config: Config) -> dict[str, str]:
    """The last layers read the caches of earlier ones."""
    layers, kinds = config["num_hidden_layers"], config["layer_types"]
    return {
        f"blk.{index}.{name}.weight": f"blk.{kinds.index(kinds[index])}.{name}.weight"
        for index in range(max(layers - config["num_kv_shared_layers"], 0), layers)
        for name in ("attn_k", "attn_v", "attn_k_norm")
    }


def _read_3n(settings: Settings, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    usual = [NormalDist().inv_cdf(0.95) if index < 10 else -math.inf for index in range(layers)]
    cutoffs = settings.get(_SPARSITY, usual)
    if not isinstance(cutoffs, list) or len(cutoffs) != layers or not all(type(each) is float for each in cutoffs):
        raise settings.refusal(_SPARSITY, f"a number for each of the {layers} layers")
    return {
        "intermediate_size": settings.counts(_WIDTH, layers),
        # The first files have it as a float.
        "num_kv_shared_layers": int(settings.number(_SHARING, max(layers - _OWN_CACHES_OF_3N, 0))),
        "activation_sparsity_pattern": [round(NormalDist().cdf(each), 6) for each in cutoffs],
        "laurel_rank": _rows_of(settings, "blk.0.laurel_l.weight", 1),
        "vocab_size_per_layer_input": _rows_of(settings, "per_layer_token_embd.weight", 1),
    }


def _write_3n(config: Config) -> Keys:
    """llama.cpp reads none of these from the file."""
    layers, shares = config["num_hidden_layers"], config["activation_sparsity_pattern"]
    assumed = {
        "num_kv_shared_layers": max(layers - _OWN_CACHES_OF_3N, 0),
        "activation_sparsity_pattern": [0.95 * (index < 10) for index in range(layers)],
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    for name, value in assumed.items():
        if config[name] != value:
            raise ValueError(f"llama.cpp needs its {name} to be {value}, got {config[name]}")
    return {
        _WIDTH: config["intermediate_size"],
        _SHARING: config["num_kv_shared_layers"],
        _SPARSITY: [NormalDist().inv_cdf(each) if each else -math.inf for each in shares],
    }


def _read_rope_of_4(settings: Settings, full_size: int) -> dict[str, Any]:
    """The layers without a window rotate by only their highest frequencies."""
    divisors = divisors_of(settings, full_size)
    rotated = int((divisors == 1).sum())
    if not (divisors[rotated:] >= _NOT_ROTATED / 2).all():
        raise ValueError(f"tensor {ROPE_DIVISORS} must hold ones, and then only divisors of {_NOT_ROTATED}")
    full = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}
    return {
        "full_attention": full | {"rope_theta": rope_base(settings, "rope.freq_base")},
        "sliding_attention": {"rope_type": "default", "rope_theta": rope_base(settings, "rope.freq_base_swa")},
    }


def _read_4(settings: Settings, config: Config) -> Config:
    layers, kinds = config["num_hidden_layers"], config["layer_types"]
    if kinds[-1] != "full_attention":
        raise settings.refusal(PATTERN, "false for the last layer")
    heads = dict(zip(kinds, settings.counts(KEY_HEADS, layers, config["num_attention_heads"]), strict=True))
    widths, full_size = settings.counts(_WIDTH, layers), config["head_dim"]
    local_size = settings.count("attention.key_length_swa")
    for name, size in (("rope.dimension_count", full_size), ("rope.dimension_count_swa", local_size)):
        if settings.count(name, size) != size:
            raise settings.refusal(name, f"the head size, {size}")
    settings.skip("attention.value_length_swa")
    block = f"blk.{kinds.index('full_attention')}"
    return {
        "head_dim": local_size,
        "global_head_dim": full_size,
        "num_key_value_heads": heads.get("sliding_attention", heads["full_attention"]),
        "num_global_key_value_heads": heads["full_attention"],
        "attention_k_eq_v": not any(settings.has_tensor(f"{block}.attn_{each}.weight") for each in ("v", "qkv")),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "rope_parameters": _read_rope_of_4(settings, full_size),
        "vocab_size_per_layer_input": _rows_of(settings, "per_layer_token_embd.weight", config["vocab_size"]),
        "enable_moe_block": has_experts(settings),
    } | (_experts_of_4(settings) if has_experts(settings) else {})


def _experts_of_4(settings: Settings) -> Config:
    experts, chosen = settings.count("expert_count"), settings.count("expert_used_count")
    if chosen > experts:
        raise settings.refusal("expert_used_count", f"at most the {experts} experts")
    width = settings.count("expert_feed_forward_length")
    return {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


def _write_4(config: Config) -> Keys:
    layers, ropes = config["num_hidden_layers"], config["rope_parameters"]
    own = {int(index): fields for index, fields in (config.get("per_layer_config") or {}).items()}
    full = config | own.get(layers - 1, {})
    pairs = full["head_dim"] // 2
    rotated = int(pairs * ropes["full_attention"].get("partial_rotary_factor", 1))
    wide = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    keys = {
        PATTERN: [kind == "sliding_attention" for kind in config["layer_types"]],
        KEY_HEADS: [(config | own.get(index, {}))["num_key_value_heads"] for index in range(layers)],
        _WIDTH: [config["intermediate_size"] * (1 + (index >= layers - wide)) for index in range(layers)],
        ROPE_DIVISORS: torch.tensor([1.0] * rotated + [_NOT_ROTATED] * (pairs - rotated)),
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        "rope.freq_base": float(ropes["full_attention"]["rope_theta"]),
        "rope.freq_base_swa": float(ropes["sliding_attention"]["rope_theta"]),
    }
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {name: full["head_dim"], f"{name}_swa": config["head_dim"]}
    if config.get("enable_moe_block"):
        keys |= {"expert_count": config["num_experts"], "expert_used_count": config["num_experts_per_tok"]}
        keys |= {"expert_feed_forward_length": config["moe_intermediate_size"]}
    return keys


_GEMMA = DECODER.but("gemma", "gemma", offsets_norms=True)
_NORMS = {"post_attention_layernorm": "post_attention_norm"}

ARCHITECTURES = (
    _GEMMA,
    _GEMMA.but(
        "gemma2",
        "gemma2",
        rules=(sliding_layers(2), _query_scale(46)),
        defaults={"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    _GEMMA.but(
        "gemma3",
        "gemma3_text",
        rules=(sliding_layers(6), local_rope(10_000), _query_scale(62)),
        fixed={"attn_logit_softcapping": None},
    ),
    DECODER.but(
        "gemma3n",
        "gemma3n_text",
        rules=(sliding_layers(5), local_rope(10_000), Rule(_read_3n, _write_3n)),
        fixed={"num_kv_shared_layers": 0},
        spare=_keys_of_sharing_layers,
        defaults={"final_logit_softcapping": 30.0, "embedding_length_per_layer_input": 256},
        names={
            r"model\.altup_projections\.(\d+)": r"altup_proj[\1]",
            r"model\.altup_unembed_projections\.(\d+)": r"altup_unembd_proj[\1]",
            r"altup\.correct_output_scale": "altup_correct_scale.weight",
        },
    ),
    Architecture(
        "gemma4",
        ("gemma4_text", "gemma4_unified_text"),
        (sliding_layers(6), Rule(_read_4, _write_4)),
        fixed=dict.fromkeys(("num_experts", "num_experts_per_tok", "moe_intermediate_size")),
        spare=_keys_of_sharing_layers,
        names=_NORMS
        | {
            "layer_scalar": "layer_output_scale.weight",
            r"router\.scale": "ffn_gate_inp.scale",
            r"router\.per_expert_scale": "ffn_down_exps.scale",
        },
    ),
)
