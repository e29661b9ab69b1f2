from typing import Any

from ferrule.transformers.families.family import Family, GgufForm, decoder_config
from ferrule.transformers.settings import Settings


def _config(settings: Settings) -> dict[str, Any]:
    return decoder_config(settings) | {"mlp_bias": settings.has_tensor("blk.0.ffn_up.bias")}


LLAMA = Family("llama", ("llama",), "Llama", gguf=GgufForm("llama", _config, interleaves_heads=True), replays=True)
