"""The model types with latent attention. All share GGUF's architecture deepseek2."""

import torch
from torch import Tensor

from ferrule.gguf.architectures.architecture import Architecture, Rule
from ferrule.gguf.architectures.layouts import Layout
from ferrule.gguf.architectures.rope import rope_keys, rope_parameters
from ferrule.gguf.architectures.settings import Config, Keys, Settings

_SOFTMAX, _SIGMOID = 1, 2
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def _scoring(settings: Settings) -> int | None:
    """None for a model with no experts."""
    if not settings.get("expert_count"):
        return None
    scoring = settings.get("expert_gating_func") or _SOFTMAX
    if scoring not in (_SOFTMAX, _SIGMOID):
        raise settings.refusal("expert_gating_func", "1 (softmax) or 2 (sigmoid)")
    return scoring


def _read_attention(settings: Settings, config: Config) -> Config:
    if settings.get("attention.temperature_scale"):
        raise settings.refusal("attention.temperature_scale", "absent")
    if settings.number("rope.scaling.attn_factor", 1) != 1:
        raise settings.refusal("rope.scaling.attn_factor", "1")
    settings.skip("attention.q_lora_rank", _LOG_MULTIPLIER)
    rope_size = settings.count("rope.dimension_count")
    key_size, value_size = (
        settings.count(f"attention.{part}_length_mla", settings.get(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    if rope_size % 2 != 0 or rope_size >= key_size:
        raise settings.refusal("rope.dimension_count", f"even, and below the key's {key_size}")
    rope = rope_parameters(settings, rope_size)
    # The file has a tenth of it.
    if rope["rope_type"] == "yarn" and (mscale := round(settings.number(_LOG_MULTIPLIER, 0) * 10, 6)):
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    has_low_rank_q = settings.has_tensor("blk.0.attn_q_a.weight")
    return {
        "rope_parameters": rope,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": settings.count("attention.q_lora_rank") if has_low_rank_q else None,
        "head_dim": rope_size,
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": value_size,
    }


def _write_attention(config: Config) -> Keys:
    """To llama.cpp, the latent is the one head of keys."""
    rope, rope_size = config["rope_parameters"], config["qk_rope_head_dim"]
    return rope_keys(rope, rope_size, config["max_position_embeddings"]) | {
        _LOG_MULTIPLIER: 0.1 * rope["mscale_all_dim"] if rope.get("mscale_all_dim") else None,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "attention.key_length": config["kv_lora_rank"] + rope_size,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + rope_size,
        "attention.value_length_mla": config["v_head_dim"],
    }


def _read_softmax_routing(settings: Settings, config: Config) -> Config:
    if settings.get("expert_weights_norm"):
        raise settings.refusal("expert_weights_norm", "false with softmax scores")
    return {"topk_method": "greedy" if config["n_group"] == 1 else "group_limited_greedy"}


def _write_no_experts(config: Config) -> Keys:
    return {
        "leading_dense_block_count": config["num_hidden_layers"],
        "expert_feed_forward_length": config["intermediate_size"],
        "expert_shared_count": 0,
    }


def _write_dense_layers(config: Config) -> Keys:
    kinds = config.get("mlp_layer_types")
    return {} if kinds is None else {"leading_dense_block_count": kinds.count("dense")}


def _keys_and_values(values: Tensor, config: Config) -> dict[str, Tensor]:
    """Each head's two parts, which are quantised along different axes."""
    keys, rest = values.unflatten(0, (config["num_attention_heads"], -1)).tensor_split([config["qk_nope_head_dim"]], 1)
    return {"attn_k_b": keys.mT, "attn_v_b": rest}


_LATENT = Architecture(
    "deepseek2",
    (),
    (Rule(_read_attention, _write_attention),),
    redundant=(
        *("leading_dense_block_count", "expert_shared_count", "expert_weights_scale", "expert_weights_norm"),
        *("expert_gating_func", "expert_feed_forward_length"),
    ),
    layouts={
        "attn_kv_b": Layout(
            cut=_keys_and_values, join=lambda parts: torch.cat([parts[0].mT, parts[1]], 1).flatten(0, 1)
        )
    },
)

ARCHITECTURES = (
    _LATENT.but(
        "deepseek2",
        "youtu",
        rules=(Rule(lambda *_: {}, _write_no_experts),),
        claims=lambda each: _scoring(each) is None,
    ),
    _LATENT.but(
        "deepseek2",
        "deepseek_v2",
        rules=(Rule(_read_softmax_routing, lambda _: {"expert_gating_func": _SOFTMAX}),),
        claims=lambda each: _scoring(each) == _SOFTMAX,
    ),
    _LATENT.but(
        "deepseek2",
        "deepseek_v3",
        "glm4_moe_lite",
        rules=(Rule(lambda *_: {}, _write_dense_layers),),
        constants={"expert_gating_func": _SIGMOID},
    ),
)
