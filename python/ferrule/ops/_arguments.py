"""Checks of the arguments that the compiled ops never see as they came."""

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
