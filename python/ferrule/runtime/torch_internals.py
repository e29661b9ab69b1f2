"""The private APIs of PyTorch that the ops need, in every version from 2.10 on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiling(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def schema_of(overload: Any) -> torch.FunctionSchema:
    return overload._schema
