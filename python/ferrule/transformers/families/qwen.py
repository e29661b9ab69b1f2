from typing import Any

from ferrule.transformers.families.family import LAYER_MODULES, Family, GgufForm, decoder_config
from ferrule.transformers.settings import Settings

_MOE_MODULES = (
    LAYER_MODULES
    | {"ffn_gate_inp": "mlp.gate"}
    | {f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")}
)


def _moe_config(settings: Settings) -> dict[str, Any]:
    config = decoder_config(settings)
    experts, chosen = settings.count("expert_count"), settings.count("expert_used_count")
    if chosen > experts:
        raise settings.refusal("expert_used_count", f"at most the {experts} experts")
    return config | {
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": settings.count("expert_feed_forward_length", config["intermediate_size"] // chosen),
        "norm_topk_prob": True,
    }


QWEN2 = Family("qwen2", ("qwen2",), "Qwen2", gguf=GgufForm("qwen2", decoder_config), replays=True)
QWEN3 = Family("qwen3", ("qwen3",), "Qwen3", gguf=GgufForm("qwen3", decoder_config), replays=True)
QWEN3_MOE = Family(
    "qwen3_moe", ("qwen3_moe",), "Qwen3Moe", gguf=GgufForm("qwen3moe", _moe_config, _MOE_MODULES), replays=True
)
QWEN3_NEXT = Family("qwen3_next", ("qwen3_next",), "Qwen3Next", norm_offset=1.0)
QWEN3_5 = Family("qwen3_5", ("qwen3_5_text", "qwen3_5"), "Qwen3_5", norm_offset=1.0)
QWEN3_5_MOE = Family("qwen3_5_moe", ("qwen3_5_moe_text", "qwen3_5_moe"), "Qwen3_5Moe", norm_offset=1.0)
