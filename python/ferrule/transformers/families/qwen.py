from typing import Any

from ferrule.transformers.families.family import MOE_MODULES, Family, GgufForm, decoder_config, experts_config
from ferrule.transformers.settings import Settings


def _moe_config(settings: Settings) -> dict[str, Any]:
    experts, fields = experts_config(settings)
    return decoder_config(settings) | fields | {"num_experts": experts, "norm_topk_prob": True}


QWEN2 = Family("qwen2", ("qwen2",), "Qwen2", gguf=GgufForm("qwen2", decoder_config))
QWEN3 = Family("qwen3", ("qwen3",), "Qwen3", gguf=GgufForm("qwen3", decoder_config))
QWEN3_MOE = Family("qwen3_moe", ("qwen3_moe",), "Qwen3Moe", gguf=GgufForm("qwen3moe", _moe_config, MOE_MODULES))
