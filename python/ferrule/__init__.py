"""Fused LLM-inference kernels with one numerical contract on every device."""

from ferrule import compat, migrate  # noqa: F401 - so that `ferrule.migrate` needs no import of its own
from ferrule.gguf.reader import GgufFile, GgufTensor, read_gguf
from ferrule.models import accelerate, load
from ferrule.models import quantization_config_class as _quantization_config_class
from ferrule.ops.attention import attention, rope, rope_cos_sin, rope_write_cache
from ferrule.ops.deltanet import causal_conv1d, gated_delta_rule
from ferrule.ops.elementwise import activation, geglu, glu, multiply_add, sigmoid_glu, swiglu
from ferrule.ops.fp8 import add_rms_norm_fp8_, concat_quantize_fp8, quantize_fp8, rms_norm_fp8
from ferrule.ops.indexer import mla_indexer
from ferrule.ops.linear import linear
from ferrule.ops.mla import (
    merge_attention,
    mla_decode,
    mla_gather_cache,
    mla_plan,
    mla_prefill,
    mla_sparse,
    mla_write_cache,
)
from ferrule.ops.moe import moe_combine, moe_route
from ferrule.ops.norm import add_rms_norm, add_rms_norm_, gated_rms_norm, layer_norm, rms_norm
from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.paged_attention import paged_attention, paged_write_cache
from ferrule.ops.quant import dequantize, quantize, quantized_embedding, quantized_matmul, quantized_moe
from ferrule.ops.sample import sample
from ferrule.runtime.backends import backends, batch_invariant, use_backend
from ferrule.runtime.quant_type import QuantType
from ferrule.runtime.recording import Recording, record
from ferrule.runtime.threads import follow_cpu_quota as _follow_cpu_quota
from ferrule.runtime.tracing import Call, trace

__version__ = "0.1.0"

__all__ = [
    "Call",
    "GgufFile",
    "GgufTensor",
    "PackedWeight",
    "QuantType",
    "Recording",
    "accelerate",
    "activation",
    "add_rms_norm",
    "add_rms_norm_",
    "add_rms_norm_fp8_",
    "attention",
    "backends",
    "batch_invariant",
    "causal_conv1d",
    "compat",
    "concat_quantize_fp8",
    "dequantize",
    "gated_delta_rule",
    "gated_rms_norm",
    "geglu",
    "glu",
    "layer_norm",
    "linear",
    "load",
    "merge_attention",
    "mla_decode",
    "mla_gather_cache",
    "mla_indexer",
    "mla_plan",
    "mla_prefill",
    "mla_sparse",
    "mla_write_cache",
    "moe_combine",
    "moe_route",
    "multiply_add",
    "pack",
    "paged_attention",
    "paged_write_cache",
    "quantize",
    "quantize_fp8",
    "quantized_embedding",
    "quantized_matmul",
    "quantized_moe",
    "read_gguf",
    "record",
    "rms_norm",
    "rms_norm_fp8",
    "rope",
    "rope_cos_sin",
    "rope_write_cache",
    "sample",
    "sigmoid_glu",
    "swiglu",
    "trace",
    "use_backend",
]


def __getattr__(name: str) -> type:
    """`FerruleConfig` is a class of Transformers, which the ops do not need."""
    if name != "FerruleConfig":
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    return _quantization_config_class()


_follow_cpu_quota()
