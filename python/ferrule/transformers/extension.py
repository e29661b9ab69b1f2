"""Changes a module by giving it a subclass of its stock class, so it keeps its name, type and attributes."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.runtime.backends import has_kernels
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.families import FAMILY_OF_MODULE
from ferrule.transformers.families.family import Family


class Extension(nn.Module):
    """Comes before the stock class. Stored pickles name its subclasses."""

    stock_class: Any
    family: Family

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_extended, type(self).__bases__, self.__getstate__()


@functools.cache
def _extended_class(extension: Any, stock_class: Any) -> type[Extension]:
    # Transformers finds a class's registered features, and its source, by its module and name.
    home = stock_class.__module__
    attributes = {"stock_class": stock_class, "family": FAMILY_OF_MODULE[home], "__module__": home}
    return type(stock_class.__name__, (extension, stock_class), attributes)


def new_extended(extension: Any, stock_class: Any) -> Extension:
    """Stored pickles name this function."""
    return object.__new__(_extended_class(extension, stock_class))


def extend(module: Any, extension: Any) -> None:
    if not isinstance(module, extension):
        module.__class__ = _extended_class(extension, module.__class__)


def is_watched(module: nn.Module) -> bool:
    """Somebody's hook or patch expects to see the module called."""
    hooks = nn.modules.module
    watchers = module._forward_hooks or module._forward_pre_hooks
    return (
        bool(watchers or hooks._global_forward_hooks or hooks._global_forward_pre_hooks) or "forward" in module.__dict__
    )


def suits_kernels(x: Tensor) -> bool:
    """Where this is false, stock code is better than the native formulas."""
    device = x.device.type
    return x.dtype in FLOAT_TYPES and has_kernels(device) and not torch.is_autocast_enabled(device)


_CPU_MULTIPLIES_BF16 = torch.cpu._is_avx512_bf16_supported()


def vendor_wins_prefill(x: Tensor) -> bool:
    """PyTorch has matrix units for many tokens of this kind, and Ferrule's float kernels use none."""
    return x.device.type != "cpu" or (_CPU_MULTIPLIES_BF16 and x.dtype == torch.bfloat16)
