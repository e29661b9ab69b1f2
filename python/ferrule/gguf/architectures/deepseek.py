"""The model types with latent attention. All three share GGUF's architecture deepseek2."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ferrule.gguf.architectures.architecture import Architecture, Config, Shapes
from ferrule.gguf.architectures.decoder import (
    MOE_MODULES,
    common_config,
    experts_config,
    experts_shapes,
    mlp_shapes,
    norm_shapes,
)
from ferrule.gguf.architectures.rope import rope_parameters
from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.reader import GgufTensor
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType

_SOFTMAX, _SIGMOID = 1, 2
_MODULES = MOE_MODULES | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}


def _scoring(settings: Settings) -> int | None:
    """None for a model with no experts."""
    if not settings.get("expert_count"):
        return None
    scoring = settings.get("expert_gating_func") or _SOFTMAX
    if scoring not in (_SOFTMAX, _SIGMOID):
        raise settings.refusal("expert_gating_func", "1 (softmax) or 2 (sigmoid)")
    return scoring


def _dense_config(settings: Settings) -> Config:
    if settings.get("attention.temperature_scale"):
        raise settings.refusal("attention.temperature_scale", "absent")
    if settings.number("rope.scaling.attn_factor", 1) != 1:
        raise settings.refusal("rope.scaling.attn_factor", "1")
    settings.skip("attention.head_count_kv", "attention.q_lora_rank", "leading_dense_block_count")
    settings.skip("expert_shared_count", "expert_weights_scale", "expert_weights_norm", "expert_gating_func")
    config = common_config(settings)
    rope_size = settings.count("rope.dimension_count")
    key_size, value_size = (
        settings.count(f"attention.{part}_length_mla", settings.get(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    if rope_size % 2 != 0 or rope_size >= key_size:
        raise settings.refusal("rope.dimension_count", f"even, and below the key's {key_size}")
    config["rope_parameters"] = rope_parameters(settings, rope_size)
    settings.skip("rope.scaling.yarn_log_multiplier")
    if config["rope_parameters"]["rope_type"] == "yarn":
        # The file has a tenth of it.
        mscale = round(settings.number("rope.scaling.yarn_log_multiplier", 0) * 10, 6)
        config["rope_parameters"] |= {"mscale": mscale, "mscale_all_dim": mscale} if mscale else {}
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": settings.count("attention.q_lora_rank")
        if settings.has_tensor("blk.0.attn_q_a.weight")
        else None,
        "kv_lora_rank": settings.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": value_size,
    }


def _sparse_config(settings: Settings) -> Config:
    experts, fields = experts_config(settings)
    groups = settings.count("expert_group_count", 1)
    top_groups = settings.count("expert_group_used_count", groups)
    if experts % groups != 0:
        raise settings.refusal("expert_group_count", f"a divisor of the {experts} experts")
    if not fields["num_experts_per_tok"] <= top_groups * experts // groups <= experts:
        raise settings.refusal("expert_group_used_count", f"at most {groups}, and enough for the chosen experts")
    return (
        _dense_config(settings)
        | fields
        | {
            "n_routed_experts": experts,
            "n_shared_experts": settings.count("expert_shared_count"),
            "first_k_dense_replace": settings.count("leading_dense_block_count", 0, least=0),
            "routed_scaling_factor": settings.number("expert_weights_scale", 1) or 1.0,
            "norm_topk_prob": bool(settings.get("expert_weights_norm")),
            "n_group": groups,
            "topk_group": top_groups,
        }
    )


def _v2_config(settings: Settings) -> Config:
    config = _sparse_config(settings)
    if config["norm_topk_prob"]:
        raise settings.refusal("expert_weights_norm", "false with softmax scores")
    return config | {"topk_method": "greedy" if config["n_group"] == 1 else "group_limited_greedy"}


def _latent_attention_shapes(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    queries: Shapes
    if q_rank is None:
        queries = {"attn_q.weight": (heads * (nope + rope), hidden)}
    else:
        queries = {
            "attn_q_a.weight": (q_rank, hidden),
            "attn_q_a_norm.weight": (q_rank,),
            "attn_q_b.weight": (heads * (nope + rope), q_rank),
        }
    return queries | {
        "attn_kv_a_mqa.weight": (kv_rank + rope, hidden),
        "attn_kv_a_norm.weight": (kv_rank,),
        "attn_kv_b.weight": (heads * (nope + value), kv_rank),
        "attn_output.weight": (hidden, heads * value),
    }


def _has_experts(config: Config, layer: int) -> bool:
    return "n_routed_experts" in config and layer >= config["first_k_dense_replace"]


def _shapes(config: Config, layer: int) -> Shapes:
    if _has_experts(config, layer):
        mlp = experts_shapes(config, config["n_routed_experts"])
        mlp |= mlp_shapes(config, config["n_shared_experts"] * config["moe_intermediate_size"], "_shexp")
    else:
        mlp = mlp_shapes(config)
    return _latent_attention_shapes(config) | mlp | norm_shapes(config, "attn_norm", "ffn_norm")


def _v3_shapes(config: Config, layer: int) -> Shapes:
    bias: Shapes = {"exp_probs_b.bias": (config["n_routed_experts"],)} if _has_experts(config, layer) else {}
    return _shapes(config, layer) | bias


def _with_whole_up_projections(tensors: Mapping[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Newer files have each head's two parts of it apart, and quantised along different axes."""
    result = dict(tensors)
    for name, keys in tensors.items():
        values = tensors.get(name.replace("attn_k_b.", "attn_v_b."))
        if values is None or values is keys:
            continue
        if len(keys.shape) != 3 or keys.shape[:2] != values.shape[::2]:
            raise ValueError(f"tensor {name} of shape {list(keys.shape)} does not fit {values.name}")
        whole = torch.cat([dequantize(keys.read(), keys.qtype).mT, dequantize(values.read(), values.qtype)], 1).flatten(
            0, 1
        )
        whole_name = name.replace("attn_k_b.", "attn_kv_b.")
        result[whole_name] = GgufTensor(whole_name, QuantType.F32, whole.shape, whole)
        del result[name], result[values.name]
    return result


YOUTU = Architecture(
    "deepseek2",
    ("youtu",),
    _dense_config,
    _shapes,
    _MODULES,
    claims=lambda settings: _scoring(settings) is None,
    rearrange=_with_whole_up_projections,
)
DEEPSEEK_V2 = replace(
    YOUTU, model_types=("deepseek_v2",), config=_v2_config, claims=lambda settings: _scoring(settings) == _SOFTMAX
)
DEEPSEEK_V3 = replace(
    YOUTU,
    model_types=("deepseek_v3",),
    config=_sparse_config,
    layer_shapes=_v3_shapes,
    layer_tensors={"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"},
    claims=lambda settings: _scoring(settings) == _SIGMOID,
)
