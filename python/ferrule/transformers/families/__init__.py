"""The supported model families, with related ones in one file."""

from ferrule.transformers.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, YOUTU
from ferrule.transformers.families.gemma import GEMMA2, GEMMA3
from ferrule.transformers.families.llama import LLAMA
from ferrule.transformers.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from ferrule.transformers.families.qwen_hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT

FAMILIES = (
    LLAMA,
    QWEN2,
    QWEN3,
    GEMMA3,
    GEMMA2,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN3_5,
    QWEN3_5_MOE,
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    YOUTU,
)
SUPPORTED = ", ".join(family.package for family in FAMILIES)
FAMILY_OF_MODULE = {family.modeling_module: family for family in FAMILIES}
