"""The families with Gated DeltaNet layers. Qwen3.6 is Qwen3.5's classes with other weights."""

from dataclasses import replace

from ferrule.transformers.families.family import Family

QWEN3_NEXT = Family("qwen3_next", ("qwen3_next",), "Qwen3Next", norm_offset=1.0, is_hybrid=True)
QWEN3_5 = Family("qwen3_5", ("qwen3_5_text", "qwen3_5"), "Qwen3_5", norm_offset=1.0, is_hybrid=True, turns_by_axes=True)
QWEN3_5_MOE = replace(
    QWEN3_5,
    package="qwen3_5_moe",
    model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
    class_prefix="Qwen3_5Moe",
)
