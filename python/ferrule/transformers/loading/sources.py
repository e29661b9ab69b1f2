"""Finds what a name means: a GGUF file or a checkpoint, on disk or on the Hub."""

import difflib
import os
import re
from pathlib import Path

from ferrule.gguf.reader import shards_of
from ferrule.transformers.loading.hub import Hub

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CHECKPOINT_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")
_LISTED_FILES = 30


def no_such_file(name: str) -> FileNotFoundError:
    folder, file = os.path.split(name)
    similar = difflib.get_close_matches(file, os.listdir(folder or "."), 1) if os.path.isdir(folder or ".") else []
    hint = f"; did you mean {os.path.join(folder, similar[0])}?" if similar else ""
    return FileNotFoundError(f"load: no such file or folder: {name}{hint}")


def _is_hub_id(name: str) -> bool:
    """Ids have dots too, as in Qwen/Qwen2.5-0.5B, but seldom before letters alone."""
    suffix = os.path.splitext(name)[1][1:].lower()
    is_file = suffix.isalpha() and ("/" not in name or bool(difflib.get_close_matches(suffix, ["gguf"])))
    return _HUB_ID.fullmatch(name) is not None and not is_file


def _only_gguf(name: str, files: list[str]) -> str | None:
    """None if there is a checkpoint, or no GGUF file."""
    if any(_CHECKPOINT_WEIGHTS.fullmatch(file) for file in files):
        return None
    # Image towers and importance matrices come as GGUF files too.
    models = (file for file in files if file.lower().endswith(".gguf") and not re.search("mmproj|imatrix", file))
    found = sorted({shards_of(file)[0] for file in models})
    if len(found) > 1:
        more = f" and {len(found) - _LISTED_FILES} more" * (len(found) > _LISTED_FILES)
        raise ValueError(
            f"load: {name} has several models; set gguf_file to one of {', '.join(found[:_LISTED_FILES])}{more}"
        )
    return found[0] if found else None


def _in_folder(name: str, gguf_file: str | None) -> str | None:
    if gguf_file is None:
        files = [str(path.relative_to(name)) for pattern in ("*", "*/*.gguf") for path in Path(name).glob(pattern)]
        gguf_file = _only_gguf(name, files)
    if gguf_file is not None:
        return os.path.join(name, gguf_file)
    if not os.path.exists(os.path.join(name, "config.json")):
        raise FileNotFoundError(f"load: the folder {name} has no config.json and no .gguf file")
    return None


def _on_hub(name: str, gguf_file: str | None, hub: Hub) -> str | None:
    # A checkpoint that is in the cache needs no listing, which would wait for the network.
    is_cached = any(hub.has_cached(name, each) for each in ("model.safetensors", "model.safetensors.index.json"))
    if (gguf_file := gguf_file or (None if is_cached else _only_gguf(name, hub.files(name)))) is None:
        return None
    first, *others = shards_of(gguf_file)
    path = hub.download(name, first)
    for shard in others:
        hub.pinned_to(path).download(name, shard)
    return path


def find_gguf(name: str, gguf_file: str | None, hub: Hub = Hub()) -> str | None:  # noqa: B008 - it is frozen
    """The path of the GGUF file that is meant, or None for a Transformers checkpoint."""
    name = os.path.expanduser(name)
    if os.path.isdir(name):
        return _in_folder(name, gguf_file)
    if os.path.exists(name):
        if gguf_file is not None:
            raise ValueError(f"load: gguf_file names a file within a folder or a Hub repository, but {name} is a file")
        return name
    if not _is_hub_id(name):
        raise no_such_file(name)
    return _on_hub(name, gguf_file, hub)
