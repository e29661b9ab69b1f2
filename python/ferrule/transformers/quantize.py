"""Quantises the matrices of a loaded model."""

import warnings

import torch
from torch import nn

from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantType, QuantTypeLike, type_id
from ferrule.transformers.families import FAMILIES, FAMILY_OF_MODULE, SUPPORTED
from ferrule.transformers.modules.experts import quantize_experts
from ferrule.transformers.modules.quantized import (
    QuantizedMatrix,
    SharedWeight,
    quantize_matrix,
    stand_in,
    type_for_width,
)
from ferrule.transformers.stock import is_experts, is_stock, places_in

_MATRIX_CLASSES = {"Linear", "Embedding", *(name for family in FAMILIES for name in family.embedding_classes)}


def _is_matrix(parent: nn.Module, name: str) -> bool:
    # An unknown parent may read its child's weight itself.
    known_parent = any(kind.__module__ in FAMILY_OF_MODULE for kind in type(parent).__mro__)
    child = parent.get_submodule(name)
    # A router's choices would change with its rounding. It, and an image tower, also read their weights themselves.
    if name == "gate" or "Vision" in type(parent).__name__:
        return False
    return known_parent and type(child).__name__ in _MATRIX_CLASSES and is_stock(child)


def block_type(function: str, quantize: QuantTypeLike) -> QuantType:
    """The type that a `quantize` argument names."""
    allowed = [kind for kind in QuantType if kind.can_quantize and kind.block_size > 1]
    try:
        return allowed[allowed.index(QuantType(type_id(function, quantize)))]
    except ValueError:
        names = ", ".join(kind.name.lower() for kind in allowed)
        raise ValueError(f"{function}: quantize must be one of {names}, got {quantize!r}") from None


def quantize_matrices(
    model: nn.Module,
    qtype: QuantType,
    progress: Progress,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """By default a matrix keeps its device, and an embedding its dtype."""
    places = [(parent, name) for parent, name in places_in(model) if _is_matrix(parent, name)]
    experts = [(parent, name) for parent, name in places_in(model) if is_experts(parent.get_submodule(name))]
    keys = [id(parent.get_submodule(name).weight) for parent, name in places]  # Taken while all weights are alive.
    done: dict[int, SharedWeight | None] = {}
    for count, ((parent, name), key) in enumerate(zip(places, keys, strict=True), 1):
        stock = parent.get_submodule(name)
        weight = stock.get_parameter("weight")
        if key not in done:
            packed = quantize_matrix(weight, qtype, device or weight.device)
            done[key] = None if packed is None else SharedWeight(packed)
        if (shared := done[key]) is not None:
            parent.set_submodule(name, stand_in(stock, shared, dtype or weight.dtype))
        progress("quantising", count, len(places) + len(experts))
    for count, (parent, name) in enumerate(experts, len(places) + 1):
        if (quantized := quantize_experts(parent.get_submodule(name), qtype, device)) is not None:
            parent.set_submodule(name, quantized)
        progress("quantising", count, len(places) + len(experts))


def warn_if_unmet(function: str, model: nn.Module, qtype: QuantType) -> None:
    weights = [module.weight for module in model.modules() if isinstance(module, QuantizedMatrix)]
    blocks = [weight for weight in weights if weight.qtype.block_size > 1]
    if others := [each.qtype.name for each in blocks if each.qtype != type_for_width(qtype, each.shape[-1])]:
        message = f"{len(others)} matrices stay {', '.join(sorted(set(others)))}, since only floats are quantised"
    elif method := getattr(getattr(model, "hf_quantizer", None), "quantization_config", None):
        message = f"the matrices that Transformers has quantised by {type(method).__name__} stay as they are"
    elif not blocks:
        message = f"it quantised nothing: it knows the matrices of {SUPPORTED} whose width fits a block"
    else:
        return
    warnings.warn(f"{function} was asked for {qtype.name}, but {message}", stacklevel=4)
