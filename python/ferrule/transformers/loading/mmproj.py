"""Finds the mmproj file that has a GGUF model's image tower."""

import os
import warnings

from ferrule.gguf.architectures.towers import tower_of
from ferrule.gguf.reader import GgufFile, read_gguf
from ferrule.transformers.loading.hub import Hub

# These are of no use but with images. For others the tower must be asked for, since it changes the model's class.
_MADE_FOR_IMAGES = ("qwen2vl", "qwen3vl", "qwen3vlmoe")
_PRECISIONS = ("bf16", "f16", "f32")


def _candidates(files: list[str]) -> list[str]:
    """Those that lose nothing come first."""
    found = [file for file in files if "mmproj" in os.path.basename(file).lower() and file.lower().endswith(".gguf")]
    return sorted(found, key=lambda file: ([each not in file.lower() for each in _PRECISIONS], file))


def _belongs_to(mmproj: GgufFile, file: GgufFile) -> bool:
    """A folder may have the towers of several models of one size."""
    try:
        tower_of(mmproj, file)
    except ValueError:
        return False
    return mmproj.metadata.get("general.name") == file.metadata.get("general.name")


def find_mmproj(name: str, file: GgufFile, mmproj: str | bool | None, hub: Hub) -> GgufFile | None:
    """`name` is the folder, the file or the repository that `file` came from."""
    if mmproj is False or (mmproj is None and file.metadata["general.architecture"] not in _MADE_FOR_IMAGES):
        return None
    is_local, hub = os.path.exists(name), hub.pinned_to(file.paths[0])
    folder = name if os.path.isdir(name) else os.path.dirname(name)

    def read(each: str) -> GgufFile:
        return read_gguf(os.path.join(folder, each) if is_local else hub.download(name, each))

    if isinstance(mmproj, str):
        return read_gguf(mmproj) if os.path.exists(os.path.expanduser(mmproj)) else read(mmproj)
    candidates = _candidates(os.listdir(folder or ".") if is_local else hub.files(name))
    if found := next((tower for tower in map(read, candidates) if _belongs_to(tower, file)), None):
        return found
    reason = f"{candidates[0]} is of another model" if candidates else "it has no mmproj file beside it"
    if mmproj:
        raise ValueError(f"{reason}; name the file in mmproj")
    if candidates:
        warnings.warn(
            f"{file.paths[0]} is loaded for text alone, since {reason}; name the file in mmproj", stacklevel=4
        )
    return None
