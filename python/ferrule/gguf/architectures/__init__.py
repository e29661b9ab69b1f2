"""The architectures that Ferrule reads from GGUF files, with related ones in one file."""

from ferrule.gguf.architectures.architecture import Architecture
from ferrule.gguf.architectures.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, YOUTU
from ferrule.gguf.architectures.gemma import GEMMA3
from ferrule.gguf.architectures.llama import LLAMA
from ferrule.gguf.architectures.qwen import QWEN2, QWEN3, QWEN3_MOE
from ferrule.gguf.architectures.qwen_hybrid import QWEN3_5, QWEN3_5_MOE
from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.reader import GgufFile

ARCHITECTURES = (LLAMA, QWEN2, QWEN3, GEMMA3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE, DEEPSEEK_V2, DEEPSEEK_V3, YOUTU)


def architecture_of(file: GgufFile) -> Architecture:
    name = file.metadata.get("general.architecture")
    if file.metadata.get("general.type") == "adapter" or "adapter.type" in file.metadata:
        raise ValueError("it is a LoRA adapter, and holds no model")
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise ValueError("its weights are rotated (prism.hadamard), which Ferrule cannot undo")
    for architecture in ARCHITECTURES:
        if architecture.name == name and architecture.claims(Settings(file)):
            return architecture
    names = ", ".join(dict.fromkeys(architecture.name for architecture in ARCHITECTURES))
    raise ValueError(f"its architecture must be one of {names}, got {name!r:.60}")
