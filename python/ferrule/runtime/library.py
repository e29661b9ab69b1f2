"""Loads the compiled library, which registers `torch.ops.ferrule`."""

import ctypes
import json
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parents[1] / "lib"
_PATH = FOLDER / "libferrule_torch.so"

if not _PATH.exists():
    raise ImportError(f"Ferrule's compiled library is missing from {FOLDER}; run `make build` or `pip install .`")

torch.ops.load_library(str(_PATH))
functions = ctypes.CDLL(str(_PATH))
ops: Any = torch.ops.ferrule


def query(name: str, *arguments: bytes) -> Any:
    """The answer of a function in bindings/torch/queries.cpp. Bytes that are not UTF-8 become surrogates."""
    function = getattr(functions, f"ferrule_py_{name}")
    function.restype = ctypes.c_char_p
    answer = function(*arguments)
    if answer is None:
        raise MemoryError(f"{name}: out of memory")
    return json.loads(answer.decode("utf-8", "surrogateescape"))
