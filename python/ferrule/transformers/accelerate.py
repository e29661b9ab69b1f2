"""Replaces the modules of one model. Nothing is patched for the whole process."""

from typing import Any

from torch import nn
from transformers import GenerationMixin

from ferrule.runtime.quant_type import QuantTypeLike
from ferrule.transformers.extension import extend
from ferrule.transformers.families import FAMILY_OF_MODULE
from ferrule.transformers.generation.generate import install_generate
from ferrule.transformers.layers import fuse_layer
from ferrule.transformers.modules.attention import FusedAttention
from ferrule.transformers.modules.deltanet import FusedDeltaNet, InterleavedDeltaNet
from ferrule.transformers.modules.experts import (
    FloatExperts,
    FusedRouter,
    GatedSharedExpertBlock,
    GroupedRouter,
)
from ferrule.transformers.modules.latent_attention import LatentAttention
from ferrule.transformers.modules.mlp import FusedMlp
from ferrule.transformers.modules.norms import GatedRMSNorm, RMSNorm, gate_activation
from ferrule.transformers.modules.projections import Projecting
from ferrule.transformers.packed_methods import override_for_packed_weights
from ferrule.transformers.quantize import block_type, quantize_matrices, warn_if_unmet
from ferrule.transformers.stock import is_experts, is_stock, places_in


def replace_norms_and_layers(model: nn.Module) -> None:
    for parent, name in places_in(model):
        stock = parent.get_submodule(name)
        family = FAMILY_OF_MODULE.get(type(stock).__module__)
        if family is None:
            continue
        kind = type(stock).__name__.removeprefix(family.class_prefix)
        if kind == "DecoderLayer":
            fuse_layer(stock, family.norms_branches)
        elif kind == "RMSNorm" and is_stock(stock):
            parent.set_submodule(name, RMSNorm(stock, family.norm_offset))
        elif kind == "RMSNormGated" and is_stock(stock) and gate_activation(stock) is not None:
            parent.set_submodule(name, GatedRMSNorm(stock))


def _extension_of(module: nn.Module) -> Any:
    family = FAMILY_OF_MODULE.get(type(module).__module__)
    if family is None or "forward" in vars(module):
        return None
    kind = type(module).__name__.removeprefix(family.class_prefix)
    if kind == "MLP":
        return FusedMlp
    if is_experts(module):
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
            install_generate(module)
        if (extension := _extension_of(module)) is not None:
            extend(module, extension)
        if isinstance(module, Projecting):
            module.join_projections()


def accelerate(model: nn.Module, quantize: QuantTypeLike | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    qtype = None if quantize is None else block_type("accelerate", quantize)
    replace_norms_and_layers(model)
    if qtype is not None:
        quantize_matrices(model, qtype, lambda *_: None)
    fuse_modules(model)
    override_for_packed_weights(model)
    if qtype is not None:
        warn_if_unmet("accelerate", model, qtype)
