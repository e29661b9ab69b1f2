from typing import Any

from ferrule.transformers.families.family import LAYER_MODULES, Family, GgufForm, decoder_config
from ferrule.transformers.rope_settings import rope_base, scaled
from ferrule.transformers.settings import Settings

# GGUF stores no query scale. The 27B model, the only one of this depth, takes it from the width.
_LAYERS_OF_27B = 62
_PATTERN = "attention.sliding_window_pattern"


def _config(settings: Settings) -> dict[str, Any]:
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


_LAYER_MODULES = LAYER_MODULES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

GEMMA2 = Family(
    "gemma2",
    ("gemma2",),
    "Gemma2",
    norm_offset=1.0,
    norms_branches=True,
    embedding_classes=("Gemma2TextScaledWordEmbedding",),
    caps_scores=True,
)
GEMMA3 = Family(
    "gemma3",
    ("gemma3_text", "gemma3"),
    "Gemma3",
    norm_offset=1.0,
    norms_branches=True,
    embedding_classes=("Gemma3TextScaledWordEmbedding",),
    gguf=GgufForm("gemma3", _config, _LAYER_MODULES),
    norms_heads_first=True,
    turns_by_layer_type=True,
)
