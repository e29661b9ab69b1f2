"""Finds the modules that are safe to replace."""

from collections.abc import Iterator

from torch import nn

from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.families import FAMILY_OF_MODULE
from ferrule.transformers.modules.experts import is_stock_experts


def places_in(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            # A `forward` on the instance is somebody's patch, such as for offloading, and must stay in charge.
            if "forward" not in vars(child):
                yield parent, name


def is_stock(module: nn.Module) -> bool:
    """Its class is PyTorch's or a supported family's own, with a weight of a dtype that the ops take."""
    home = type(module).__module__
    weight = getattr(module, "weight", None)
    known = home in FAMILY_OF_MODULE or home.startswith("torch.nn.modules.")
    return known and type(weight) is nn.Parameter and weight.dtype in FLOAT_TYPES


def is_experts(module: nn.Module) -> bool:
    return type(module).__module__ in FAMILY_OF_MODULE and is_stock_experts(module)
