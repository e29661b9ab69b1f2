"""The supported model families, one to a file."""

from ferrule.transformers.families.gemma import GEMMA3
from ferrule.transformers.families.llama import LLAMA
from ferrule.transformers.families.qwen import QWEN2, QWEN3

FAMILIES = (LLAMA, QWEN2, QWEN3, GEMMA3)
SUPPORTED = ", ".join(family.gguf_architecture for family in FAMILIES)
