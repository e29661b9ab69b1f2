"""Registers the shapes of an op's results, for tracing. Arguments are checked when an op runs."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.library import register_fake

from ferrule.runtime.library import ops
from ferrule.runtime.torch_internals import schema_of

Fake = TypeVar("Fake", bound=Callable[..., Any])


def into_form(op: str) -> str | None:
    """The name of the form of `op` that writes to given tensors, if it has one."""
    name = f"{op.removesuffix('_')}_into"
    has_results = bool(schema_of(getattr(ops, op).default).returns)
    return name if has_results and hasattr(ops, name) else None


def fake(*names: str) -> Callable[[Fake], Fake]:
    """Registers the fake of these ops, and those of their `_into` forms."""

    def register(function: Fake) -> Fake:
        for op in names:
            register_fake(f"ferrule::{op}", function)
            if (into := into_form(op)) is not None:
                derive_fakes(into)
        return function

    return register


def _like_first(count: int) -> Callable[..., Tensor | tuple[Tensor, ...] | None]:
    def results(first: Tensor, *others: Any) -> Tensor | tuple[Tensor, ...] | None:
        tensors = tuple(first.new_empty(first.shape) for _ in range(count))
        return tensors[0] if count == 1 else tensors or None

    return results


def derive_fakes(*names: str) -> None:
    """For ops whose results, as many as the schema has, take the first argument's shape and dtype."""
    for op in names:
        fake(op)(_like_first(len(schema_of(getattr(ops, op).default).returns)))
