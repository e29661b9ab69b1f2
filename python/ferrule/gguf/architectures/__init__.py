"""The architectures that Ferrule reads and writes as GGUF files, with related ones in one file."""

from ferrule.gguf.architectures import deepseek, gemma, gpt, llama, moe, qwen, state_space
from ferrule.gguf.architectures.architecture import Architecture
from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.reader import GgufFile

ARCHITECTURES: tuple[Architecture, ...] = tuple(
    each for family in (llama, qwen, gemma, deepseek, moe, state_space, gpt) for each in family.ARCHITECTURES
)


def architecture_of(file: GgufFile) -> Architecture:
    name = file.metadata.get("general.architecture")
    if file.metadata.get("general.type") == "adapter" or "adapter.type" in file.metadata:
        raise ValueError("it is a LoRA adapter, and holds no model")
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise ValueError("its weights are rotated (prism.hadamard), which Ferrule cannot undo")
    for architecture in ARCHITECTURES:
        if architecture.name == name and architecture.claims(Settings(file)):
            return architecture
    if name == "clip":
        raise ValueError("it is an image tower; load the text model's file, with this one as mmproj")
    names = ", ".join(sorted({architecture.name for architecture in ARCHITECTURES}))
    raise ValueError(f"its architecture must be one of {names}, got {name!r:.60}")
