from ferrule.transformers.families.family import Family

DEEPSEEK_V2 = Family("deepseek_v2", ("deepseek_v2",), "DeepseekV2")
DEEPSEEK_V3 = Family("deepseek_v3", ("deepseek_v3",), "DeepseekV3")
