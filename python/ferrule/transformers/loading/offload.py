"""Chooses the layers whose experts stay on the CPU. A token reads few of them, so they are the cheapest to leave."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.packed import pack
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.modules.experts import Experts, uses_interface
from ferrule.transformers.modules.quantized import SharedWeight
from ferrule.transformers.quantize.packing import install
from ferrule.transformers.quantize.targets import Target

# For the cache, the activations and the workspace: this much, or a share of the free memory if that is less.
_RESERVED_BYTES, _RESERVED_SHARE = 3 << 30, 6


def free_bytes(device: torch.device) -> int | None:
    """None where there is nothing to choose, as on the CPU."""
    if device.type not in ("cuda", "xpu"):
        return None
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def experts_for_cpu(model: nn.Module, sizes: dict[str, int], placement: Placement) -> list[str]:
    """The paths of those modules, from the first layer on. `sizes` has the bytes that each tensor will take."""
    paths = [path for path, module in model.named_modules() if uses_interface(module)]
    if placement.cpu_experts is not None:
        return paths[: placement.cpu_experts]
    if not paths or (free := free_bytes(placement.device)) is None:
        return []
    excess, chosen = sum(sizes.values()) + min(_RESERVED_BYTES, free // _RESERVED_SHARE) - free, []
    for path in paths:
        if excess > 0:
            chosen.append(path)
            excess -= sum(size for name, size in sizes.items() if name.startswith(f"{path}."))
    if chosen:
        message = "%s has %.1f GiB free, so the experts of %d of %d layers stay on the CPU"
        logging.getLogger("ferrule").warning(message, placement.device, free / 2**30, len(chosen), len(paths))
    return chosen


def is_within(name: str, paths: list[str]) -> bool:
    return name.startswith(tuple(f"{path}." for path in paths))


def parameter_sizes(model: Any, size_of: Callable[[str, Tensor], int]) -> dict[str, int]:
    tied = model.all_tied_weights_keys.keys()
    return {
        name: size_of(name, each) for name, each in model.named_parameters(remove_duplicate=False) if name not in tied
    }


def keep_on_cpu(model: nn.Module, paths: list[str]) -> None:
    """Before the model moves to its device."""
    for module in map(model.get_submodule, paths):
        if not isinstance(module, Experts):  # Their floats are packed as they are.
            target = Target(module, Experts.parts_of(module), Experts)
            views = {
                name: part.view(module.get_parameter(part.parameter).detach()) for name, part in target.parts.items()
            }
            weights = {name: SharedWeight(pack(view, FLOAT_TYPES[view.dtype])) for name, view in views.items()}
            install(target, weights, target.parameters()[0].dtype)
        vars(module)["stays_on_cpu"] = True
