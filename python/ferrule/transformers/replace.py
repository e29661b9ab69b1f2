"""Replaces the modules of one model. Nothing is patched for the whole process."""

import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import GenerationMixin

from ferrule.models import Progress
from ferrule.quant_type import FLOAT_TYPES, QuantType, QuantTypeLike, type_id
from ferrule.transformers.attention import FusedAttention
from ferrule.transformers.deltanet import FusedDeltaNet, InterleavedDeltaNet
from ferrule.transformers.experts import (
    FloatExperts,
    FusedRouter,
    GatedSharedExpertBlock,
    GroupedRouter,
    is_stock_experts,
    quantize_experts,
)
from ferrule.transformers.extension import extend
from ferrule.transformers.families import FAMILIES, FAMILY_OF_MODULE, SUPPORTED
from ferrule.transformers.generation import install_replay
from ferrule.transformers.latent_attention import LatentAttention
from ferrule.transformers.layers import fuse_layer
from ferrule.transformers.matrices import QuantizedMatrix, SharedWeight, quantize_matrix, stand_in
from ferrule.transformers.mlp import FusedMlp
from ferrule.transformers.norms import GatedRMSNorm, RMSNorm, gate_activation
from ferrule.transformers.projections import Projecting

_MATRIX_CLASSES = {"Linear", "Embedding", *(name for family in FAMILIES for name in family.embedding_classes)}


def _children(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            # A `forward` on the instance is somebody's patch, such as for offloading, and must stay in charge.
            if "forward" not in vars(child):
                yield parent, name


def _is_stock(module: nn.Module) -> bool:
    """Its class is PyTorch's or a supported family's own, with a weight of a dtype that the ops take."""
    home = type(module).__module__
    weight = getattr(module, "weight", None)
    known = home in FAMILY_OF_MODULE or home.startswith("torch.nn.modules.")
    return known and type(weight) is nn.Parameter and weight.dtype in FLOAT_TYPES


def _is_matrix(parent: nn.Module, name: str) -> bool:
    # An unknown parent may read its child's weight itself.
    known_parent = any(kind.__module__ in FAMILY_OF_MODULE for kind in type(parent).__mro__)
    child = parent.get_submodule(name)
    # A router's choices would change with its rounding. It, and an image tower, also read their weights themselves.
    if name == "gate" or "Vision" in type(parent).__name__:
        return False
    return known_parent and type(child).__name__ in _MATRIX_CLASSES and _is_stock(child)


def _is_experts(module: nn.Module) -> bool:
    return type(module).__module__ in FAMILY_OF_MODULE and is_stock_experts(module)


def replace_norms(model: nn.Module) -> None:
    for parent, name in _children(model):
        stock = parent.get_submodule(name)
        family = FAMILY_OF_MODULE.get(type(stock).__module__)
        if family is None:
            continue
        kind = type(stock).__name__.removeprefix(family.class_prefix)
        if kind == "DecoderLayer":
            fuse_layer(stock, family.norms_branches)
        elif kind == "RMSNorm" and _is_stock(stock):
            parent.set_submodule(name, RMSNorm(stock, family.norm_offset))
        elif kind == "RMSNormGated" and _is_stock(stock) and gate_activation(stock) is not None:
            parent.set_submodule(name, GatedRMSNorm(stock))


def _extension_of(module: nn.Module) -> Any:
    family = FAMILY_OF_MODULE.get(type(module).__module__)
    if family is None or "forward" in vars(module):
        return None
    kind = type(module).__name__.removeprefix(family.class_prefix)
    if kind == "MLP":
        return FusedMlp
    if _is_experts(module):
        return FloatExperts
    if kind == "GatedDeltaNet":
        return InterleavedDeltaNet if "in_proj_qkvz" in module._modules else FusedDeltaNet
    if kind == "SparseMoeBlock" and family.is_hybrid:
        return GatedSharedExpertBlock
    if family.is_latent:
        return {"Attention": LatentAttention, "TopkRouter": GroupedRouter}.get(kind)
    return {"Attention": FusedAttention, "TopKRouter": FusedRouter}.get(kind)


def fuse_modules(model: nn.Module) -> None:
    """The last step, once the matrices are as they will stay."""
    for module in model.modules():
        if type(module).__module__ in FAMILY_OF_MODULE and isinstance(module, GenerationMixin):
            install_replay(module)
        if (extension := _extension_of(module)) is not None:
            extend(module, extension)
        if isinstance(module, Projecting):
            module.join_projections()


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
    places = [(parent, name) for parent, name in _children(model) if _is_matrix(parent, name)]
    experts = [(parent, name) for parent, name in _children(model) if _is_experts(parent.get_submodule(name))]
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


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError(
        "save_pretrained: a quantised model has no stock checkpoint; keep the file that it came from, or its state_dict"
    )


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, QuantizedMatrix) for module in model.modules())


def _forget_quantized_ties(model: nn.Module) -> None:
    """Those share their weight already, and `tie_weights` would fail to find it among the parameters."""
    for owner in model.modules():
        gone = tuple(f"{name}." for name, module in owner.named_modules() if isinstance(module, QuantizedMatrix))
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(owner, attribute, None), dict):
                vars(owner)[attribute] = {key: source for key, source in ties.items() if not source.startswith(gone)}


def guard_saving(model: nn.Module) -> None:
    """A checkpoint of GGUF bytes under a stock config could not be loaded again."""
    if is_quantized(model) and hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_to_save
        _forget_quantized_ties(model)


def accelerate(model: nn.Module, quantize: QuantTypeLike | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    qtype = None if quantize is None else block_type("accelerate", quantize)
    replace_norms(model)
    if qtype is not None:
        quantize_matrices(model, qtype, lambda *_: None)
    fuse_modules(model)
    guard_saving(model)
    if qtype is not None and not is_quantized(model):
        warnings.warn(
            f"accelerate quantised nothing: it knows the matrices of {SUPPORTED} whose width fits a block", stacklevel=3
        )
