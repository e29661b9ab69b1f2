"""Puts Ferrule into one model. Nothing is patched for the whole process."""

import ctypes
import warnings
from collections.abc import Collection

from torch import nn

from ferrule.runtime.quant_type import QuantTypeLike
from ferrule.transformers.alignment import align_parameters
from ferrule.transformers.attention.interface import use_ferrule_attention
from ferrule.transformers.generation.batching import install_continuous_batching
from ferrule.transformers.generation.generate import install_generate
from ferrule.transformers.modules.activations import Activation
from ferrule.transformers.modules.attention import FusedAttention
from ferrule.transformers.modules.deltanet import FusedDeltaNet, InterleavedDeltaNet
from ferrule.transformers.modules.expert_tables import EXPERT_TABLES
from ferrule.transformers.modules.experts_interface import use_ferrule_experts
from ferrule.transformers.modules.indexer import Indexer
from ferrule.transformers.modules.kda import ForgetGate, KimiDeltaAttention
from ferrule.transformers.modules.latent_attention import LatentAttention
from ferrule.transformers.modules.mlp import FusedMlp
from ferrule.transformers.modules.norms import GatedRMSNorm, LayerNorm, RMSNorm
from ferrule.transformers.modules.projections import Projecting
from ferrule.transformers.modules.quantized import QuantizedMatrix
from ferrule.transformers.modules.replacement import Replacement, replace_modules
from ferrule.transformers.modules.rotary import RotaryEmbedding
from ferrule.transformers.modules.routers import FusedRouter
from ferrule.transformers.modules.sparse_attention import SparseLatentAttention
from ferrule.transformers.packed_methods import override_for_packed_weights
from ferrule.transformers.quantize import mix_of, quantize_matrices, warn_if_unmet
from ferrule.transformers.quantize.diffusers_gguf import pack_gguf_layers
from ferrule.transformers.quantize.plan import modules_named

_REPLACEMENTS = (
    *EXPERT_TABLES,
    GatedRMSNorm,
    RMSNorm,
    LayerNorm,
    Activation,
    FusedMlp,
    RotaryEmbedding,
    FusedRouter,
    FusedDeltaNet,
    InterleavedDeltaNet,
    ForgetGate,
    KimiDeltaAttention,
    Indexer,
    SparseLatentAttention,
    LatentAttention,
    FusedAttention,
)


def fuse_modules(model: nn.Module, skipped: Collection[nn.Module] = ()) -> None:
    """The last step, once the matrices are as they will stay."""
    use_ferrule_attention(model)
    use_ferrule_experts(model)
    align_parameters(model)
    replace_modules(model, _REPLACEMENTS, skipped)
    for module in model.modules():
        install_generate(module)
        install_continuous_batching(module)
        if isinstance(module, Projecting):
            module.join_projections()
    override_for_packed_weights(model)
    ctypes.CDLL(None).malloc_trim(0)  # The replaced weights would stay resident as holes in the heap.


def accelerate(model: nn.Module, quantize: QuantTypeLike | None, skip: Collection[str] | str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    mix, skipped = None if quantize is None else mix_of("accelerate", quantize), modules_named(model, skip)
    pack_gguf_layers(model, skipped)
    if mix is not None:
        quantize_matrices(model, mix, skipped)
    fuse_modules(model, skipped)
    if mix is not None:
        warn_if_unmet("accelerate", model, mix, skipped)
    elif not any(
        isinstance(each, Replacement | QuantizedMatrix) or "generate" in vars(each) for each in model.modules()
    ):
        message = "accelerate changed nothing: no module computes what an op of Ferrule does, and quantize is not set"
        warnings.warn(message, stacklevel=3)
