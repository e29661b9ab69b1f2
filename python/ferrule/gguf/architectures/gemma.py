from ferrule.gguf.architectures.architecture import Architecture, Config, Shapes
from ferrule.gguf.architectures.decoder import (
    LAYER_MODULES,
    attention_shapes,
    decoder_config,
    head_norm_shapes,
    mlp_shapes,
    norm_shapes,
)
from ferrule.gguf.architectures.rope import rope_base, scaled
from ferrule.gguf.architectures.settings import Settings

# GGUF stores no query scale. The 27B model, the only one of this depth, takes it from the width.
_LAYERS_OF_27B = 62
_PATTERN = "attention.sliding_window_pattern"
_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
_LAYER_MODULES = LAYER_MODULES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _config(settings: Settings) -> Config:
    config = decoder_config(settings)
    layers = config["num_hidden_layers"]
    window = int(settings.number("attention.sliding_window", 0))
    if isinstance(settings.get(_PATTERN), list):
        slides = settings.flags(_PATTERN, layers)
    else:
        slides = [(index + 1) % settings.count(_PATTERN, 6) != 0 for index in range(layers)]
    if config["rope_parameters"].get("truncate") is False:  # Transformers reads it for no single type of layer.
        raise settings.refusal("rope.scaling.yarn_truncate", "true")
    local = {"rope_type": "default", "rope_theta": rope_base(settings, "rope.freq_base_swa")}
    if settings.number("rope.scaling.attn_factor", 1) != 1:
        local = scaled(settings, local, config["head_dim"], 1.0)
    per_head = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": per_head if layers == _LAYERS_OF_27B else config["head_dim"],
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
    }


def _shapes(config: Config, layer: int) -> Shapes:
    return attention_shapes(config) | head_norm_shapes(config) | mlp_shapes(config) | norm_shapes(config, *_NORMS)


GEMMA3 = Architecture(
    "gemma3",
    ("gemma3_text", "gemma3"),
    _config,
    _shapes,
    _LAYER_MODULES,
    offset_norms=(*_NORMS, "attn_q_norm", "attn_k_norm", "output_norm"),
)
