"""The device and the dtype that a model gets when the caller names none."""

import torch

from ferrule.runtime.backends import has_kernels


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
