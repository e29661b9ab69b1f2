"""The mixtures of experts that belong to no larger family."""

from ferrule.gguf.architectures.architecture import LAYER_NORM_EPSILON, RMS_EPSILON, Rule
from ferrule.gguf.architectures.gpt import FIXED_EPSILON
from ferrule.gguf.architectures.layers import MLP_KINDS, sliding_layers
from ferrule.gguf.architectures.layouts import SQUEEZED
from ferrule.gguf.architectures.llama import DECODER, PARTLY_ROTATED
from ferrule.gguf.architectures.rope import local_rope
from ferrule.gguf.architectures.settings import Config, Keys, Settings

SIGMOID = {"expert_gating_func": 2}
NORMALISED = {"expert_weights_norm": True}
_WIDTH, _SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"


def _read_dbrx(settings: Settings, config: Config) -> Config:
    """Its class keeps most fields in two inner configs."""
    attention = {
        "kv_n_heads": config["num_key_value_heads"],
        "clip_qkv": settings.number("attention.clamp_kqv"),
        "rope_theta": config["rope_parameters"]["rope_theta"],
    }
    experts = {
        "ffn_hidden_size": settings.count("feed_forward_length"),
        "moe_num_experts": settings.count("expert_count"),
        "moe_top_k": settings.count("expert_used_count"),
    }
    return {"attn_config": attention, "ffn_config": experts}


def _write_dbrx(config: Config) -> Keys:
    attention, experts = config["attn_config"], config["ffn_config"]
    return {
        "attention.head_count_kv": attention["kv_n_heads"],
        "attention.clamp_kqv": float(attention["clip_qkv"] or 1e30),
        "feed_forward_length": experts["ffn_hidden_size"],
        "expert_count": experts["moe_num_experts"],
        "expert_used_count": experts["moe_top_k"],
    }


def _read_one_width(settings: Settings, config: Config) -> Config:
    return {"intermediate_size": settings.count(_WIDTH, config["intermediate_size"])}


def _write_shared_width(config: Config) -> Keys:
    return {_SHARED_WIDTH: config["moe_intermediate_size"] * config["n_shared_experts"]}


def _count_shared_experts(settings: Settings, config: Config) -> Config:
    """Older files give only their whole width."""
    shared = settings.file.tensors.get(f"blk.{config['num_hidden_layers'] - 1}.ffn_up_shexp.weight")
    count = shared.shape[0] // config["moe_intermediate_size"] if shared and shared.shape else 0
    return {"n_shared_experts": count or config["n_shared_experts"]}


def _read_cohere(settings: Settings, config: Config) -> Config:
    """Its norms are of the kind whose epsilon the file has."""
    is_rms = settings.get(RMS_EPSILON) is not None
    epsilon = settings.number(RMS_EPSILON if is_rms else LAYER_NORM_EPSILON)
    return {
        "prefix_dense_intermediate_size": config["intermediate_size"],
        "intermediate_size": settings.count(_WIDTH),
        "layer_norm_eps": epsilon,
        "rms_norm_eps": epsilon if is_rms else None,
        "expert_selection_fn": "sigmoid",
    }


def _write_cohere(config: Config) -> Keys:
    width = config["intermediate_size"]
    return {
        "feed_forward_length": config["prefix_dense_intermediate_size"] or width,
        _WIDTH: width,
        _SHARED_WIDTH: width * config["n_shared_experts"],
        LAYER_NORM_EPSILON: config["layer_norm_eps"],
        RMS_EPSILON: config["rms_norm_eps"],
    }


# The class has no dense layers, and so no field for the experts' width alone.
_ONE_WIDTH = Rule(_read_one_width, lambda config: dict.fromkeys((_WIDTH, _SHARED_WIDTH), config["intermediate_size"]))
_SHARED_EXPERTS = Rule(_count_shared_experts, _write_shared_width)
_FULL_ATTENTION = Rule(lambda _, config: {"layer_types": ["full_attention"] * config["num_hidden_layers"]})

ARCHITECTURES = (
    DECODER.but(
        "gpt-oss",
        "gpt_oss",
        rules=(sliding_layers(2), Rule(_read_one_width, lambda config: {_WIDTH: config["intermediate_size"]})),
    ),
    DECODER.but("olmoe", "olmoe", fixed={"norm_topk_prob": False, "clip_qkv": None}),
    PARTLY_ROTATED.but("glm4moe", "glm4_moe", "solar_open", constants=SIGMOID),
    DECODER.but("dots1", "dots1", rules=(_FULL_ATTENTION,), constants=SIGMOID, fixed={"sliding_window": None}),
    DECODER.but(
        "afmoe", "afmoe", rules=(sliding_layers(4),), constants=SIGMOID | NORMALISED, fixed={"mup_enabled": True}
    ),
    DECODER.but(
        "ernie4_5-moe",
        "ernie4_5_moe",
        rules=(_SHARED_EXPERTS,),
        layouts={"exp_probs_b": SQUEEZED},
        fixed={"moe_layer_end_index": -1},
    ),
    DECODER.but("exaone-moe", "exaone_moe", rules=(sliding_layers(4), MLP_KINDS, _SHARED_EXPERTS), constants=SIGMOID),
    DECODER.but(
        "hunyuan-moe",
        "hunyuan_v1_moe",
        rules=(_ONE_WIDTH,),
        constants={"expert_shared_count": 1},
        names={r"mlp\.gate": "ffn_gate_inp"},
    ),
    PARTLY_ROTATED.but(
        "minimax-m2", "minimax_m2", rules=(_ONE_WIDTH,), constants=SIGMOID, names={r"mlp\.gate": "ffn_gate_inp"}
    ),
    DECODER.but(
        "cohere2moe",
        "cohere2_moe",
        rules=(sliding_layers(4, full_first=True), MLP_KINDS, Rule(_read_cohere, _write_cohere)),
        fixed={"rms_norm_eps": None},
        constants=SIGMOID,
        names_like="dots1",
    ),
    DECODER.but("dbrx", "dbrx", rules=(FIXED_EPSILON, Rule(_read_dbrx, _write_dbrx))),
    DECODER.but(
        "mellum",
        "mellum",
        rules=(sliding_layers(4), local_rope(), MLP_KINDS),
        defaults=NORMALISED,
        names_like="qwen3moe",
    ),
    DECODER.but(
        "hy_v3",
        "hy_v3",
        rules=(MLP_KINDS, _SHARED_EXPERTS),
        constants=SIGMOID | NORMALISED,
        names_like="dots1",
        names={r"mlp\.e_score_correction_bias": "exp_probs_b"},
    ),
)
