"""Seeing which kernels ran. A trace holds for the calling thread, as `torch.no_grad` does."""

import ctypes
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ferrule.runtime.library import functions
from ferrule.runtime.scope import Scope


@dataclass(frozen=True)
class Call:
    """One op that ran."""

    op: str
    backend: str
    kernel: str


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.traces: list[list[Call]] = []


_state = _ThreadState()


def is_tracing() -> bool:
    return bool(_state.traces)


def report(call: Call) -> None:
    for calls in _state.traces:
        calls.append(call)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p)
def _on_call(op: bytes, backend: bytes, kernel: bytes) -> None:
    report(Call(op.decode(), backend.decode(), kernel.decode()))


def _set_traces(traces: list[list[Call]]) -> None:
    _state.traces = traces
    functions.ferrule_py_set_tracer(_on_call if traces else None)


class _Trace(Scope[list[Call]]):
    def save(self) -> None:
        self._outer = _state.traces

    def enter(self) -> list[Call]:
        _set_traces([*self._outer, []])
        return _state.traces[-1]

    def restore(self) -> None:
        _set_traces(self._outer)


def trace() -> AbstractContextManager[list[Call]]:
    """Yields a list to which each op is appended as it runs."""
    return _Trace()


class Untraced(_Trace):
    """Hides ops that are no part of the caller's work."""

    def enter(self) -> list[Call]:
        _set_traces([])
        return []
