from typing import Any

from ferrule.transformers.families.family import MOE_MODULES, Family, GgufForm, decoder_config, experts_config
from ferrule.transformers.settings import Settings


def _moe_config(settings: Settings) -> dict[str, Any]:
    experts, fields = experts_config(settings)
    return decoder_config(settings) | fields | {"num_experts": experts, "norm_topk_prob": True}


QWEN2 = Family("qwen2", ("qwen2",), "Qwen2", gguf=GgufForm("qwen2", decoder_config), replays=True)
QWEN3 = Family("qwen3", ("qwen3",), "Qwen3", gguf=GgufForm("qwen3", decoder_config), replays=True)
QWEN3_MOE = Family(
    "qwen3_moe", ("qwen3_moe",), "Qwen3Moe", gguf=GgufForm("qwen3moe", _moe_config, MOE_MODULES), replays=True
)
QWEN3_NEXT = Family("qwen3_next", ("qwen3_next",), "Qwen3Next", norm_offset=1.0)
QWEN3_5 = Family("qwen3_5", ("qwen3_5_text", "qwen3_5"), "Qwen3_5", norm_offset=1.0)
QWEN3_5_MOE = Family("qwen3_5_moe", ("qwen3_5_moe_text", "qwen3_5_moe"), "Qwen3_5Moe", norm_offset=1.0)
