"""Diffusers keeps a GGUF file's blocks in its linear layers, and dequantises them in every call."""

import sys
from collections.abc import Collection

import torch
from torch import nn

from ferrule.ops.packed import pack
from ferrule.runtime.quant_type import QuantType
from ferrule.transformers.modules.quantized import SharedWeight, make_quantized


def pack_gguf_layers(model: nn.Module, skipped: Collection[nn.Module]) -> None:
    if (utils := sys.modules.get("diffusers.quantizers.gguf.utils")) is None:
        return
    for module in model.modules():
        # A `forward` on the instance is somebody's patch, such as for offloading, and must stay in charge.
        is_plain = type(module) is utils.GGUFLinear and "forward" not in vars(module) and module not in skipped
        if not is_plain or not isinstance(module.weight, utils.GGUFParameter):
            continue
        qtype, dtype = QuantType(int(module.weight.quant_type)), vars(module)["compute_dtype"] or torch.float32
        if qtype.can_dequantize:
            make_quantized(module, SharedWeight(pack(module.weight.as_tensor(), qtype)), dtype, is_plain=True)
