from ferrule.transformers.families.family import Family, GgufForm, decoder_config

QWEN2 = Family("qwen2", ("qwen2",), "Qwen2", gguf=GgufForm("qwen2", decoder_config))
QWEN3 = Family("qwen3", ("qwen3",), "Qwen3", gguf=GgufForm("qwen3", decoder_config))
QWEN3_NEXT = Family("qwen3_next", ("qwen3_next",), "Qwen3Next", norm_offset=1.0)
QWEN3_5 = Family("qwen3_5", ("qwen3_5_text", "qwen3_5"), "Qwen3_5", norm_offset=1.0)
QWEN3_5_MOE = Family("qwen3_5_moe", ("qwen3_5_moe_text", "qwen3_5_moe"), "Qwen3_5Moe", norm_offset=1.0)
