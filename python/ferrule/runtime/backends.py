"""Choosing a back end, and seeing which one ran. Both hold for the calling thread, as `torch.no_grad` does."""

import ctypes
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from ferrule.runtime.library import functions, query
from ferrule.runtime.scope import Scope


@dataclass(frozen=True)
class Call:
    """One op that ran."""

    op: str
    backend: str
    kernel: str


@dataclass(frozen=True)
class BackendInfo:
    name: str
    variants: list[str]  # Those that can run here, the default first.
    devices: list[str]
    problem: str  # Why none can, or empty.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend = ""
        self.traces: list[list[Call]] = []
        self.is_recording = False


_state = _ThreadState()


def _npu_info() -> BackendInfo:
    runtime = getattr(torch, "npu", None)  # torch_npu puts it there.
    if runtime is None or not runtime.is_available():
        return BackendInfo("npu", [], [], "torch_npu is not loaded" if runtime is None else "torch_npu finds no device")
    return BackendInfo("npu", ["torch_npu"], [], "")


def backend_infos() -> list[BackendInfo]:
    """Every back end that the library knows, usable or not."""
    *compiled, reference = (BackendInfo(**info) for info in query("backends"))
    return [*compiled, _npu_info(), reference]


def backends() -> list[str]:
    """The back ends that can run on this machine."""
    return [info.name for info in backend_infos() if info.variants]


def _check_backend(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"use_backend: name must be a string, got {type(name).__name__}")
    if name == "native":
        return
    family, colon, variant = name.partition(":")
    info = BackendInfo(**query("backend", family.encode())) if family.isalpha() else None
    if family == "npu":
        info = _npu_info()
    if info is None or info.problem == "there is no such back end":
        raise ValueError(f"use_backend: name must be one of {[*backends(), 'native']}, got {name!r}")
    if not info.variants:
        raise RuntimeError(f"use_backend: the {family} back end cannot run: {info.problem}")
    if colon and variant not in info.variants:
        raise ValueError(f"use_backend: the variant of {family} must be one of {info.variants}, got {variant!r}")


def _set_backend(name: str) -> None:
    _state.backend = name
    # The NPU reaches no other device's tensors, and has its own without being asked.
    functions.ferrule_py_set_backend(b"" if name.startswith("npu") else name.encode())


class _UseBackend(Scope[None]):
    def __init__(self, name: str) -> None:
        self._name = name

    def save(self) -> None:
        _check_backend(self._name)
        self._previous = _state.backend

    def enter(self) -> None:
        _set_backend(self._name)

    def restore(self) -> None:
        _set_backend(self._previous)


def use_backend(name: str) -> AbstractContextManager[None]:
    """Runs CPU tensors on another back end, such as "reference" or "cpu:portable". GPU tensors keep their own.

    "native" runs tensors of every device in PyTorch ops.
    """
    return _UseBackend(name)


def chosen_backend() -> str:
    """The name given to the innermost `use_backend`, or an empty one."""
    return _state.backend


def runs_on_cpu_backend() -> bool:
    """Whether CPU tensors go to the CPU's own kernels."""
    return torch.compiler.is_compiling() or _state.backend.partition(":")[0] in ("", "cpu")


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


def is_recording() -> bool:
    return _state.is_recording


def set_recorder(recorder: int | None) -> None:
    _state.is_recording = recorder is not None
    functions.ferrule_py_set_recorder(ctypes.c_void_p(recorder))


_BACKEND_OF_DEVICE = {"cpu": b"cpu", "cuda": b"cuda", "xpu": b"sycl"}
_has_kernels: dict[str, bool] = {}


def has_kernels(device_type: str) -> bool:
    """Whether a compiled back end serves that kind of device."""
    if device_type not in _has_kernels:
        name = _BACKEND_OF_DEVICE.get(device_type)
        _has_kernels[device_type] = name is not None and bool(query("backend", name)["variants"])
    return _has_kernels[device_type]


# What `torch.compiler.assume_constant_result` does, without its import of the compiler.
has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def choose_device(device: torch.device | str | None) -> torch.device:
    """The device that was asked for, if it can be used. By default, a GPU that has Ferrule's kernels, or the CPU."""
    if device is None or device == "auto":
        usable = (kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available() and has_kernels(kind))
        return torch.device(next(usable, "cpu"))
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Which one depends on the build of PyTorch.
        raise ValueError(f"the device {device!s} cannot be used: {str(error).splitlines()[0]}") from error


def default_dtype(device: torch.device) -> torch.dtype:
    """Of activations. PyTorch's 16-bit attention and matmul are several times slower than fp32 on most CPUs."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16
