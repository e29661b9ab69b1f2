"""Registers a formula in plain PyTorch as an op's fallback, for devices that have no kernel.

The compiled op checks the arguments, allocates the outputs, and then calls `ferrule_native::<op>`.
"""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ferrule.ops._fakes import into_form
from ferrule.runtime.backends import chosen_backend, is_recording
from ferrule.runtime.library import ops
from ferrule.runtime.torch_internals import schema_of
from ferrule.runtime.tracing import Call, report

Formula = TypeVar("Formula", bound=Callable[..., str | None])

_library = torch.library.Library("ferrule_native", "DEF")
_warned: set[tuple[str, str]] = set()


def _announce(op: str, device: str, reason: str) -> None:
    if os.environ.get("FERRULE_STRICT") == "1":
        raise RuntimeError(f"no kernel for {device} tensors ({reason}), and FERRULE_STRICT=1 forbids the fallback")
    if (device, reason) not in _warned:
        _warned.add((device, reason))
        warnings.warn(f"Ferrule runs {op} on {device} tensors in slower PyTorch ops: {reason}", stacklevel=2)


def _full_precision(device: str) -> AbstractContextManager[Any]:
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casts else nullcontext()


def _run_on_npu(op: str, first: Tensor, *arguments: Any) -> Call | None:
    if first.device.type != "npu" or chosen_backend() == "native":
        return None
    from ferrule.ops.npu import ROUTINES

    kernel = ROUTINES[op](first, *arguments) if op in ROUTINES else None
    return None if kernel is None else Call(op, "npu", kernel)


def refuse_on_cpu(tensor: Tensor, message: str) -> None:
    """For an index past its table. Other devices give NaN, as their kernels do."""
    if tensor.device.type == "cpu":
        raise IndexError(message)


def _parameters_of(op: str) -> str:
    schema = str(schema_of(getattr(ops, into_form(op) or op).default))
    # PyTorch would not pass on the last arguments where they equal their defaults.
    return re.sub(r"=[^,]*", "", schema[schema.index("(") + 1 : schema.rindex(") ->")])


def fallback(op: str, parameters: str | None = None) -> Callable[[Formula], Formula]:
    """The formula takes the arguments of the op's `_into` form, unless `parameters` gives others in a schema's syntax.

    Its first argument is a tensor that it writes. It may return a name for its kernel.
    """

    def register(formula: Formula) -> Formula:
        def run(reason: str, first: Tensor, *arguments: Any) -> str:
            if is_recording():
                return f"{op}: a call in PyTorch ops cannot be recorded: {reason}"
            try:
                with torch.no_grad(), _full_precision(first.device.type):
                    call = _run_on_npu(op, first, *arguments)
                    if call is None:
                        _announce(op, first.device.type, reason)
                        call = Call(op, "native", formula(first, *arguments) or "pytorch")
            except Exception as error:  # The stable ABI would drop its message.
                return f"{op}: {error}"
            report(call)
            return ""

        _library.define(f"{op}(str reason, {parameters or _parameters_of(op)}) -> str")
        _library.impl(op, run, "CompositeExplicitAutograd")
        return formula

    return register
