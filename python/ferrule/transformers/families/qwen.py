from ferrule.transformers.families.family import Family

QWEN2 = Family("qwen2", ("qwen2",), "Qwen2")
QWEN3 = Family("qwen3", ("qwen3",), "Qwen3")
QWEN3_MOE = Family("qwen3_moe", ("qwen3_moe",), "Qwen3Moe")
