"""Runs a module's own code on small random inputs, to compare it with a replacement.

Agreement on random values shows that two formulas are the same only if they are smooth. A clamp may never be reached.
So a probe also names the ops that the code may use.
"""

import copy
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ferrule.runtime.torch_internals import DispatchMode, call_in_mode

Result = TypeVar("Result")

_MOVES = {
    *("_to_copy", "_unsafe_view", "cat", "clone", "copy_", "repeat", "stack"),
    *("empty", "empty_like", "new_empty", "new_zeros", "zeros", "zeros_like", "ones", "ones_like", "scalar_tensor"),
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TOLERANCE = 2e-5


class MismatchError(Exception):
    """The module does not compute what the probe expects."""


def require(condition: object) -> None:
    if not condition:
        raise MismatchError


def on_clean_thread(work: Callable[[], Result]) -> Result:
    """A new thread has no autocast, default device, recording, trace or compiler of the caller's."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with torch.no_grad():
                results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="ferrule-probe", daemon=True)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]


def agree(got: Tensor, expected: Tensor) -> bool:
    """Each row is held to its own size, so that small rows count too."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(got, expected)
    return bool(((got - expected).abs() <= _TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())


class _OnlyOps(DispatchMode):
    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self.allowed = allowed
        self.is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        require(self.is_paused or func.is_view or name in _MOVES or name.rstrip("_") in self.allowed)
        return func(*args, **(kwargs or {}))


class Probe:
    """One module's examination. Its tensors are fp32, on the CPU, and the same each time."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._mode: _OnlyOps | None = None

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def twin(self, module: Any, kind: type, children: Mapping[str, Any] | None = None, **tensors: Tensor) -> Any:
        """A module of this class with the attributes of `module`, and no hooks.

        Its parameters are those in `tensors`, and otherwise random, since trained ones may hide a term. Its children
        are those given, since the real ones are large. Buffers are not taken over unless they are given.
        """
        twin: Any = object.__new__(kind)
        vars(twin).update(vars(module), **{name: {} for name in _HOOKS}, _modules=dict(children or {}))
        vars(twin).pop("forward", None)
        if "config" in vars(twin):
            vars(twin)["config"] = copy.copy(module.config)
        vars(twin)["_buffers"] = {name: tensors[name] for name in module._buffers if name in tensors}
        vars(twin)["_parameters"] = {
            name: real if real is None else nn.Parameter(self._or_random(tensors.get(name), real), requires_grad=False)
            for name, real in module._parameters.items()
        }
        return twin

    def _or_random(self, given: Tensor | None, real: Tensor) -> Tensor:
        return self.random(*real.shape) if given is None else given

    def run(self, allowed_ops: Collection[str], function: Callable[..., Result], *given: Any, **named: Any) -> Result:
        """Raises `MismatchError` at an ATen op that is not allowed. Views, casts and copies always are."""
        self._mode = _OnlyOps(allowed_ops)
        try:
            return call_in_mode(self._mode, function, *given, **named)
        finally:
            self._mode = None

    def unchecked(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For the probe's own code within `run`."""
        mode = self._mode or _OnlyOps(())
        mode.is_paused = True
        try:
            return function(*arguments)
        finally:
            mode.is_paused = False


class BlackBox(nn.Module):
    """Takes a child's place: a fixed, cheap function of each row that no other child or formula shares."""

    def __init__(self, probe: Probe, width: int, out_width: int | None = None, scale: float = 1.0) -> None:
        super().__init__()
        self._probe = probe
        self._down = probe.random(width, 4) * width**-0.5
        self._up = probe.random(4, out_width or width) * scale
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x)
        return self._probe.unchecked(lambda: (x @ self._down + 1).tanh() @ self._up)


def widths_of(module: Any) -> tuple[int, int] | None:
    """Of a linear layer's input and output, whatever wraps or quantises it."""
    widths = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return widths if type(widths[0]) is int and type(widths[1]) is int else None  # type: ignore[return-value]
