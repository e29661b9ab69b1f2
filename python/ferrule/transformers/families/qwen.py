from ferrule.transformers.families.family import Family, decoder_config

QWEN2 = Family("qwen2", ("qwen2",), "qwen2", decoder_config, {"Qwen2RMSNorm": 0.0})
QWEN3 = Family("qwen3", ("qwen3",), "qwen3", decoder_config, {"Qwen3RMSNorm": 0.0})
