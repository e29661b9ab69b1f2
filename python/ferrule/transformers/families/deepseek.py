"""The families with latent attention."""

from ferrule.transformers.families.family import Family

DEEPSEEK_V2 = Family(
    "deepseek_v2",
    ("deepseek_v2",),
    "DeepseekV2",
    is_latent=True,
    turns_adjacent_pairs=True,
    attention_arguments=("attention_mask", "cache", "position_embeddings"),
)
DEEPSEEK_V3 = Family("deepseek_v3", ("deepseek_v3",), "DeepseekV3", is_latent=True)
YOUTU = Family("youtu", ("youtu",), "Youtu", is_latent=True)
