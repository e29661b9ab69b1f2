"""A GGUF file's rotary embedding, as parameters that a saved Transformers config keeps whole."""

import math
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.architectures.settings import Settings
from ferrule.ops.quant import dequantize

# Llama 3.1 and later store their scaling of the frequencies as a tensor of divisors.
ROPE_DIVISORS = "rope_freqs.weight"
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_base(settings: Settings, name: str) -> float:
    if (base := settings.number(name, 10_000)) <= 0:
        raise settings.refusal(name, "above 0")
    return base


def _divisors(settings: Settings, size: int) -> Tensor:
    tensor = settings.file.tensors[ROPE_DIVISORS]
    if tensor.shape != (size // 2,):
        raise ValueError(f"tensor {ROPE_DIVISORS} of shape {list(tensor.shape)} does not fit the model's heads")
    divisors = dequantize(tensor.read(), tensor.qtype)
    if not (divisors.isfinite() & (divisors > 0)).all():
        raise ValueError(f"tensor {ROPE_DIVISORS} must hold finite values above 0")
    return divisors


def _is_llama3(divisors: Tensor, base: float) -> bool:
    frequencies = base ** -(torch.arange(len(divisors), dtype=torch.float64, device="cpu") / len(divisors))
    low, high, context = _LLAMA3.values()
    kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    return torch.allclose(divisors.double(), 1 / (kept + (1 - kept) / divisors.max()), rtol=1e-5, atol=0)


def scaled(settings: Settings, rope: dict[str, Any], size: int, divisors: Tensor | float) -> dict[str, Any]:
    """LongRoPE with one table for all lengths can express any divisors, and any factor on cos and sin."""
    table = (torch.ones(size // 2, device="cpu") * divisors).tolist()
    return rope | {
        "rope_type": "longrope",
        "short_factor": table,
        "long_factor": list(table),
        "factor": 1.0,
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": settings.count("context_length"),
    }


def _yarn(settings: Settings, factor: float) -> dict[str, Any]:
    if settings.has_tensor(ROPE_DIVISORS):
        raise settings.refusal("rope.scaling.type", f"'none' or 'linear' beside the tensor {ROPE_DIVISORS}")
    if settings.get("rope.scaling.yarn_ext_factor", 1) not in (1, -1):  # -1 is llama.cpp's "not set".
        raise settings.refusal("rope.scaling.yarn_ext_factor", "1")
    original = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
    yarn: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    for name, key in (("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("attention_factor", "attn_factor")):
        if value := settings.number(f"rope.scaling.yarn_{key}", 0):
            yarn[name] = value
    if (more := settings.number("rope.scaling.attn_factor", 1)) != 1:
        yarn["attention_factor"] = more * yarn.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return yarn if settings.flag("rope.scaling.yarn_truncate", True) else yarn | {"truncate": False}


def rope_parameters(settings: Settings, size: int) -> dict[str, Any]:
    """For heads of which `size` values are rotated."""
    base = rope_base(settings, "rope.freq_base")
    rope = {"rope_type": "default", "rope_theta": base}
    settings.skip("rope.scaling.finetuned", "rope.scaling.original_context_length")
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0))
    if kind == "none" or factor == 0:
        factor = 1.0
    if kind == "yarn" and factor != 1:
        return rope | _yarn(settings, factor)
    if kind != "linear" and factor != 1:
        raise settings.refusal("rope.scaling.type", "'none', 'linear' or 'yarn'")
    is_plain = settings.number("rope.scaling.attn_factor", 1) == 1
    if not settings.has_tensor(ROPE_DIVISORS):
        if not is_plain:
            return scaled(settings, rope, size, factor)
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    divisors = _divisors(settings, size)
    if is_plain and factor == 1 and _is_llama3(divisors, base):
        return rope | _LLAMA3 | {"rope_type": "llama3", "factor": divisors.max().item()}
    return scaled(settings, rope, size, divisors * factor)
