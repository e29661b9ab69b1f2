"""Where ops go: to a back end or to a recorder. The choice holds for the calling thread, as `torch.no_grad` does."""

import ctypes
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from ferrule.runtime.library import functions, query
from ferrule.runtime.scope import Scope
from ferrule.runtime.torch_internals import constant_when_compiling


@dataclass(frozen=True)
class BackendInfo:
    name: str
    variants: list[str]  # Those that can run here, the default first.
    devices: list[str]
    problem: str  # Why none can, or empty.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend = ""
        self.is_recording = False
        self.is_batch_invariant = False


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
    """The back ends that can run PyTorch's tensors on this machine."""
    # `ascend` serves C and C++. PyTorch's tensors on the same device go to `npu`.
    return [info.name for info in backend_infos() if info.variants and info.name != "ascend"]


def _check_backend(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"use_backend: name must be a string, got {type(name).__name__}")
    if name == "native":
        return
    family, colon, variant = name.partition(":")
    if family not in ("cpu", "cuda", "sycl", "npu", "reference"):
        raise ValueError(f"use_backend: name must be one of {[*backends(), 'native']}, got {name!r}")
    info = _npu_info() if family == "npu" else BackendInfo(**query("backend", family.encode()))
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


def set_batch_invariant(is_on: bool) -> None:
    _state.is_batch_invariant = is_on
    functions.ferrule_py_set_batch_invariant(int(is_on))


class _BatchInvariant(Scope[None]):
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on

    def save(self) -> None:
        if not isinstance(self._is_on, bool):
            raise TypeError(f"batch_invariant: enabled must be a bool, got {type(self._is_on).__name__}")
        self._previous = _state.is_batch_invariant

    def enter(self) -> None:
        set_batch_invariant(self._is_on)

    def restore(self) -> None:
        set_batch_invariant(self._previous)


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """Within it, the bits that an op gives for a token do not depend on the rest of the batch."""
    return _BatchInvariant(enabled)


def is_batch_invariant() -> bool:
    return _state.is_batch_invariant


def runs_on_cpu_backend() -> bool:
    """Whether CPU tensors go to the CPU's own kernels."""
    return torch.compiler.is_compiling() or _state.backend.partition(":")[0] in ("", "cpu")


def is_recording() -> bool:
    return _state.is_recording


def set_recorder(recorder: int | None) -> None:
    _state.is_recording = recorder is not None
    functions.ferrule_py_set_recorder(ctypes.c_void_p(recorder))


_BACKEND_OF_DEVICE = {"cpu": b"cpu", "cuda": b"cuda", "xpu": b"sycl"}
_has_kernels: dict[str, bool] = {}


@constant_when_compiling
def has_kernels(device_type: str) -> bool:
    """Whether a compiled back end serves that kind of device."""
    if device_type not in _has_kernels:
        name = _BACKEND_OF_DEVICE.get(device_type)
        _has_kernels[device_type] = name is not None and bool(query("backend", name)["variants"])
    return _has_kernels[device_type]
