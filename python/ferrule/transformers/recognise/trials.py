"""Parts for probes that try a module on several kinds of input."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from ferrule.transformers.recognise.code import function_in
from ferrule.transformers.recognise.probe import BlackBox


def holds(trial: Callable[[], Any]) -> bool:
    """False also where the module's code refuses the input."""
    try:
        return bool(trial())
    except Exception:
        return False


class AnyDtypeBox(BlackBox):
    """Gives its input's dtype, as a linear layer does, so that a cast around it shows."""

    def forward(self, x: Tensor) -> Tensor:
        result = super().forward(x.float()).to(x.dtype)
        self.inputs[-1] = x
        return result


def reference_forward(kind: type) -> Callable[..., Any]:
    """The class's `forward`, with its file's functions out of the decorators that swap in GPU kernels or log."""
    forward = inspect.unwrap(kind.forward)  # type: ignore[attr-defined]
    namespace = dict(forward.__globals__)

    def rebound(function: Any) -> FunctionType:
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    for name, value in forward.__globals__.items():
        function = function_in(value)
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
            if getattr(function, "__globals__", None) is forward.__globals__:
                namespace[name] = rebound(function)
    return rebound(forward)
