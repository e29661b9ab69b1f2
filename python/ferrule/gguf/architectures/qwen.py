from ferrule.gguf.architectures.architecture import Architecture, Config, Shapes
from ferrule.gguf.architectures.decoder import (
    LAYER_MODULES,
    MOE_MODULES,
    attention_shapes,
    decoder_config,
    experts_config,
    experts_shapes,
    head_norm_shapes,
    mlp_shapes,
    norm_shapes,
)
from ferrule.gguf.architectures.settings import Settings


def _moe_config(settings: Settings) -> Config:
    experts, fields = experts_config(settings)
    return decoder_config(settings) | fields | {"num_experts": experts, "norm_topk_prob": True}


def _qwen2_shapes(config: Config, layer: int) -> Shapes:
    return (
        attention_shapes(config, only_qkv_bias=True) | mlp_shapes(config) | norm_shapes(config, "attn_norm", "ffn_norm")
    )


def _qwen3_shapes(config: Config, layer: int) -> Shapes:
    mlp = experts_shapes(config, config["num_experts"]) if "num_experts" in config else mlp_shapes(config)
    return attention_shapes(config) | head_norm_shapes(config) | mlp | norm_shapes(config, "attn_norm", "ffn_norm")


QWEN2 = Architecture("qwen2", ("qwen2",), decoder_config, _qwen2_shapes, LAYER_MODULES)
QWEN3 = Architecture("qwen3", ("qwen3",), decoder_config, _qwen3_shapes, LAYER_MODULES)
QWEN3_MOE = Architecture("qwen3moe", ("qwen3_moe",), _moe_config, _qwen3_shapes, MOE_MODULES)
