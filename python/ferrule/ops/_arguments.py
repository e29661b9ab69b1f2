"""Checks of the arguments that the compiled ops never see as they came."""

import torch
from torch import Tensor


def number_of(op: str, name: str, value: object, choices: tuple[str, ...]) -> int:
    """The position of `value` among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices.index(value)


def pair(op: str, out: object) -> tuple[Tensor, Tensor]:
    if not isinstance(out, tuple | list) or len(out) != 2 or not all(isinstance(part, Tensor) for part in out):
        raise TypeError(f"{op}: out must be a tuple of 2 tensors, got {type(out).__name__}")
    return out[0], out[1]


def result_dtype(op: str, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if dtype is None:
        return torch.float32
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"{op}: dtype must be float32, float16 or bfloat16, got {dtype}")
    if isinstance(out, Tensor) and out.dtype != dtype:
        raise TypeError(f"{op}: out must have the dtype that was asked for, {dtype}, got {out.dtype}")
    return dtype
