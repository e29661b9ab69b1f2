"""The private APIs of PyTorch that Ferrule needs, in every version from 2.10 on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiling(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def schema_of(overload: Any) -> torch.FunctionSchema:
    return overload._schema


def function_of(overload: Any) -> Callable[..., Any]:
    """The overload without its Python wrapper."""
    return overload._op


def is_composite(overload: Any) -> bool:
    """Only C++ kernels count: some ops have one in Python for the compiler alone."""
    name, key = overload.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def call_in_mode(mode: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A dispatch mode's own `with` would set flags for the whole process."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def decompose(mode: Any, overload: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite op's C++ kernel from within a dispatch mode, which then sees the ops that the kernel calls."""
    return call_in_mode(mode, overload._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def mode_depths() -> tuple[int, int]:
    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()


def push_modes(dispatch_mode: Any, function_mode: Any) -> None:
    torch._C._push_on_torch_dispatch_stack(dispatch_mode)
    torch._C._push_on_torch_function_stack(function_mode)


def pop_modes_to(depths: tuple[int, int]) -> None:
    while torch._C._len_torch_function_stack() > depths[1]:
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack() > depths[0]:
        torch._C._pop_torch_dispatch_stack(None)


def release_graph_pool(device: torch.device, pool: Any) -> None:
    """A CUDA graph capture that fails leaves the allocator serving its pool."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes a second.


set_grad_enabled = torch._C._set_grad_enabled
tensor_without_memory: Any = torch.Tensor._make_wrapper_subclass

# Context managers in C++: they are fast, and no interrupt can land inside their entry or exit.
below_autograd: Any = torch._C._AutoDispatchBelowAutograd
inference_mode: Any = torch._C._InferenceMode
without_autocast: Any = torch._C._DisableAutocast
without_dispatch_modes: Any = torch._C._DisableTorchDispatch
without_subclasses: Any = torch._C.DisableTorchFunctionSubclass


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU, in one launch."""
    if targets:
        torch._foreach_copy_(targets, sources)


def wrapper_tensor(kind: type[torch.Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass with no memory, whose `__torch_dispatch__` gets every op."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # type: ignore[attr-defined]
