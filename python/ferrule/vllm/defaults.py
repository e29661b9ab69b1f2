"""Which parts are on by default: those that are at least as fast as what vLLM has on this device."""

import platform

import torch
from vllm import envs
from vllm.platforms import current_platform

from ferrule.vllm.settings import ENABLE, parts_named_by

# vLLM has kernels for these on AMX, on Arm and in zentorch.
_MATRIX_PARTS = ("linear", "experts", "attention", "mla", "deltanet")
_HOPPER = 90


def _reason_on_cpu(part: str) -> str | None:
    # vLLM's own kernels for the CPU are not batch-invariant.
    if part not in _MATRIX_PARTS or envs.VLLM_BATCH_INVARIANT:
        return None
    if platform.machine() != "x86_64":
        return "its speed has not been compared on this CPU"
    if torch.cpu._is_amx_tile_supported():
        return "it has kernels for AMX"
    return "it has zentorch" if current_platform.is_zen_cpu() else None


def slower_reason(part: str) -> str | None:
    """Why vLLM's own may be faster. It must not start CUDA, after which a process cannot fork its workers."""
    if part == "gguf" or {part, "all"} & parts_named_by(ENABLE):
        return None
    if current_platform.is_cpu():
        return _reason_on_cpu(part)
    if current_platform.is_xpu():
        return "its speed has not been compared on an Intel GPU"
    if part in ("mla", "deltanet") and current_platform.has_device_capability(_HOPPER):
        return "it has kernels for this GPU that can be faster"
    return None
