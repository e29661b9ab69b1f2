from ferrule.transformers.families.family import Family

GEMMA2 = Family(
    "gemma2",
    ("gemma2",),
    "Gemma2",
    norm_offset=1.0,
    norms_branches=True,
    embedding_classes=("Gemma2TextScaledWordEmbedding",),
    caps_scores=True,
)
GEMMA3 = Family(
    "gemma3",
    ("gemma3_text", "gemma3"),
    "Gemma3",
    norm_offset=1.0,
    norms_branches=True,
    embedding_classes=("Gemma3TextScaledWordEmbedding",),
    norms_heads_first=True,
    turns_by_layer_type=True,
)
