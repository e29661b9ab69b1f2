"""Llama, and the dense decoders with RMS norms that differ little from it."""

from ferrule.gguf.architectures.architecture import LAYER_NORM_EPSILON, Architecture, Rule
from ferrule.gguf.architectures.layers import all_but_every, kinds_of, sliding_layers
from ferrule.gguf.architectures.layouts import PAIRED
from ferrule.gguf.architectures.rope import PARTIAL_ROPE, ROPE, local_rope
from ferrule.gguf.architectures.settings import Config, Keys, Settings

_ROPE_PATTERN = "attention.rope_pattern"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_LAYERS_OF_EXAONE_32B = 64
_EXPERTS_OF_MAVERICK = 128


def has_experts(settings: Settings) -> bool:
    return bool(settings.get("expert_count"))


def _rotating_layers(settings: Settings, layers: int, period: int = 4) -> Config:
    settings.skip_if(_ROPE_PATTERN, rotates := all_but_every(period, layers))
    return {"no_rope_layers": list(map(int, rotates))}


def _read_mistral3(settings: Settings, config: Config) -> Config:
    """Its queries grow with the position."""
    rope = config["rope_parameters"] | {
        "llama_4_scaling_beta": settings.number("attention.temperature_scale", 0),
        "original_max_position_embeddings": settings.count(_ORIGINAL_CONTEXT, config["max_position_embeddings"]),
    }
    if (multiplier := settings.number("rope.scaling.yarn_log_multiplier", 0)) and rope["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {"rope_parameters": rope}


def _write_mistral3(config: Config) -> Keys:
    rope = config["rope_parameters"]
    return {
        "attention.temperature_scale": float(rope.get("llama_4_scaling_beta") or 0),
        "rope.scaling.yarn_log_multiplier": float(rope.get("mscale_all_dim") or 0),
        _ORIGINAL_CONTEXT: rope.get("original_max_position_embeddings"),
    }


def _read_llama4(settings: Settings, config: Config) -> Config:
    layers, is_chunked = config["num_hidden_layers"], settings.get("attention.sliding_window") != 0
    step = config["interleave_moe_layer_step"]
    return _rotating_layers(settings, layers, 4 if is_chunked else layers) | {
        "layer_types": kinds_of([is_chunked and each for each in all_but_every(4, layers)], "chunked_attention"),
        "attn_temperature_tuning": is_chunked,
        "use_qk_norm": config["num_experts"] != _EXPERTS_OF_MAVERICK,
        "intermediate_size_mlp": config["intermediate_size"],
        "intermediate_size": settings.count("expert_feed_forward_length"),
        "moe_layers": list(range(step - 1, layers, step)),
    }


def _write_llama4(config: Config) -> Keys:
    return {
        "feed_forward_length": config["intermediate_size_mlp"],
        "expert_feed_forward_length": config["intermediate_size"],
        "attention.sliding_window": None if "chunked_attention" in config["layer_types"] else 0,
    }


def _read_exaone4(settings: Settings, config: Config) -> Config:
    """llama.cpp knows the model with a window by its depth."""
    layers = config["num_hidden_layers"]
    if layers == _LAYERS_OF_EXAONE_32B:
        return sliding_layers(4).read(settings, config | {"sliding_window": config["sliding_window"] or 4096})
    settings.skip_if("attention.sliding_window_pattern", [False] * layers)
    return {"sliding_window": None, "layer_types": ["full_attention"] * layers}


def _read_original_context(settings: Settings, config: Config) -> Config:
    return {"original_max_position_embeddings": settings.count(_ORIGINAL_CONTEXT, config["max_position_embeddings"])}


def _write_original_context(config: Config) -> Keys:
    return {_ORIGINAL_CONTEXT: config["original_max_position_embeddings"]}


NO_WINDOW = {"sliding_window": None}
DECODER = Architecture("", (), (ROPE,))
LLAMA = DECODER.but(
    "llama", "llama", "mistral", layouts=PAIRED, fixed=NO_WINDOW, claims=lambda settings: not has_experts(settings)
)
PAIRING_DECODER = DECODER.but("", layouts=PAIRED)
PARTLY_ROTATED = Architecture("", (), (PARTIAL_ROPE,))
_GLM4 = PARTLY_ROTATED.but("glm4", "glm4")

ARCHITECTURES = (
    LLAMA,
    LLAMA.but("llama", "mixtral", claims=has_experts, names={r"mlp\.gate": "ffn_gate_inp"}),
    PAIRING_DECODER.but("mistral3", "ministral3", rules=(Rule(_read_mistral3, _write_mistral3),), fixed=NO_WINDOW),
    DECODER.but("llama4", "llama4_text", rules=(Rule(_read_llama4, _write_llama4),)),
    PAIRING_DECODER.but(
        "smollm3",
        "smollm3",
        rules=(Rule(lambda settings, config: _rotating_layers(settings, config["num_hidden_layers"])),),
        fixed=NO_WINDOW,
    ),
    PAIRING_DECODER.but("arcee", "arcee"),
    PARTLY_ROTATED.but("phi3", "phi3", rules=(Rule(_read_original_context, _write_original_context),)),
    _GLM4,
    _GLM4.but("chatglm", "glm"),
    DECODER.but("olmo2", "olmo2", claims=lambda settings: not settings.get("attention.sliding_window")),
    DECODER.but("olmo2", "olmo3", rules=(sliding_layers(4), local_rope())),
    DECODER.but("exaone4", "exaone4", rules=(Rule(_read_exaone4, sliding_layers(4).write),)),
    DECODER.but("ernie4_5", "ernie4_5"),
    DECODER.but("hunyuan-dense", "hunyuan_v1_dense"),
    DECODER.but("seed_oss", "seed_oss"),
    PARTLY_ROTATED.but("nemotron", "nemotron", epsilon=LAYER_NORM_EPSILON, offsets_norms=True),
)
