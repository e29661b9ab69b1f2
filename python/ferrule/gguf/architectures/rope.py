"""A GGUF file's rotary embedding, as parameters that a saved Transformers config keeps whole, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.architectures.architecture import Rule
from ferrule.gguf.architectures.settings import Config, Keys, Settings
from ferrule.ops.quant import dequantize

# Llama 3.1 and later store their scaling of the frequencies as a tensor of divisors.
ROPE_DIVISORS = "rope_freqs.weight"
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ROPE_TENSORS = ROPE_DIVISORS, *_FACTORS.values()
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_base(settings: Settings, name: str, default: float = 10_000) -> float:
    if (base := settings.number(name, default)) <= 0:
        raise settings.refusal(name, "above 0")
    return base


def divisors_of(settings: Settings, size: int, name: str = ROPE_DIVISORS) -> Tensor:
    if (tensor := settings.file.tensors.get(name)) is None:
        raise ValueError(f"it lacks the tensor {name}")
    if tensor.shape != (size // 2,):
        raise ValueError(f"tensor {name} of shape {list(tensor.shape)} does not fit the model's heads")
    divisors = dequantize(tensor.read(), tensor.qtype)
    if not (divisors.isfinite() & (divisors > 0)).all():
        raise ValueError(f"tensor {name} must hold finite values above 0")
    return divisors


def _llama3_divisors(rope: dict[str, Any], pairs: int) -> Tensor:
    frequencies = rope["rope_theta"] ** -(torch.arange(pairs, dtype=torch.float64, device="cpu") / pairs)
    low, high, context = map(rope.__getitem__, _LLAMA3)
    kept = ((context * frequencies / (2 * math.pi) - low) / max(high - low, 1e-9)).clamp(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).float()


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
    for name, key in _YARN_KEYS.items():
        if value := settings.number(f"rope.scaling.{key}", 0):
            yarn[name] = value
    if (more := settings.number("rope.scaling.attn_factor", 1)) != 1:
        yarn["attention_factor"] = more * yarn.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return yarn if settings.flag("rope.scaling.yarn_truncate", True) else yarn | {"truncate": False}


def _long_rope(settings: Settings, size: int) -> dict[str, Any]:
    context = settings.count("context_length")
    original = settings.count("rope.scaling.original_context_length", context)
    return {name: divisors_of(settings, size, tensor).tolist() for name, tensor in _FACTORS.items()} | {
        "rope_type": "longrope",
        "factor": max(context / original, 1.0),
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": original,
    }


def rope_parameters(settings: Settings, size: int) -> dict[str, Any]:
    """For heads of which `size` values are rotated."""
    base = rope_base(settings, "rope.freq_base")
    rope = {"rope_type": "default", "rope_theta": base}
    settings.skip("rope.scaling.finetuned", "rope.scaling.original_context_length")
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0))
    if any(map(settings.has_tensor, _FACTORS.values())):
        return rope | _long_rope(settings, size)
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
    divisors = divisors_of(settings, size)
    llama3 = rope | _LLAMA3 | {"rope_type": "llama3", "factor": divisors.max().item()}
    if is_plain and factor == 1 and torch.allclose(divisors, _llama3_divisors(llama3, size // 2), rtol=1e-5, atol=0):
        return llama3
    return scaled(settings, rope, size, divisors * factor)


def _long_rope_keys(rope: dict[str, Any], context: int) -> Keys:
    original = rope["original_max_position_embeddings"]
    usual = math.sqrt(1 + math.log(max(rope.get("factor") or context / original, 1)) / math.log(original))
    tables = {tensor: torch.tensor(rope[name], dtype=torch.float32) for name, tensor in _FACTORS.items()}
    return tables | {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": float(rope.get("attention_factor") or usual),
    }


def rope_keys(rope: dict[str, Any], size: int, context: int) -> Keys:
    keys = {"rope.dimension_count": size, "rope.freq_base": float(rope["rope_theta"])}
    kind = rope["rope_type"]
    if kind == "llama3":
        return keys | {ROPE_DIVISORS: _llama3_divisors(rope, size // 2)}
    if kind == "longrope":
        return keys | _long_rope_keys(rope, context)
    if kind not in ("linear", "yarn"):
        return keys
    scaling = {"type": kind, "factor": float(rope["factor"])}
    if kind == "yarn":
        scaling |= {key: float(rope[name]) for name, key in _YARN_KEYS.items() if rope.get(name)}
        scaling |= {"original_context_length": rope["original_max_position_embeddings"]}
        scaling |= {} if rope.get("truncate", True) else {"yarn_truncate": False}
    return keys | {f"rope.scaling.{name}": value for name, value in scaling.items()}


def _read_whole(settings: Settings, config: Config) -> Config:
    size = config["head_dim"]
    if settings.count("rope.dimension_count", size) != size:
        raise settings.refusal("rope.dimension_count", f"the head size, {size}")
    return {"rope_parameters": rope_parameters(settings, size)}


def _read_partial(settings: Settings, config: Config) -> Config:
    size = config["head_dim"]
    rotated = settings.count("rope.dimension_count", size)
    if rotated % 2 != 0 or rotated > size or int(size * (rotated / size)) != rotated:
        raise settings.refusal("rope.dimension_count", f"even, and a simple share of the head size, {size}")
    return {"rope_parameters": rope_parameters(settings, rotated) | {"partial_rotary_factor": rotated / size}}


def _write(config: Config) -> Keys:
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    size = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    return rope_keys(rope, size, config["max_position_embeddings"])


def _read_sections(settings: Settings, config: Config) -> Config:
    if (sections := settings.get("rope.dimension_sections")) is None:
        return {}
    if not isinstance(sections, list) or len(sections) < 3 or any(type(each) is not int for each in sections):
        raise settings.refusal("rope.dimension_sections", "a list of at least three whole numbers")
    interleaves = {} if settings.architecture == "qwen2vl" else {"mrope_interleaved": True}
    return {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections[:3]} | interleaves}


def sections(usual: tuple[int, int, int]) -> Rule:
    """M-RoPE's shares of the frequencies, for time, height and width."""
    return Rule(
        _read_sections,
        lambda config: {"rope.dimension_sections": [*config["rope_parameters"].get("mrope_section", usual)[:3], 0]},
    )


def local_rope(base: float | None = None) -> Rule:
    """Layers with a window are not scaled, and have a base of their own: by default this one, or the other layers'."""

    def read(settings: Settings, config: Config) -> Config:
        full = config["rope_parameters"]
        if full.get("truncate") is False:  # Transformers reads it for no single type of layer.
            raise settings.refusal("rope.scaling.yarn_truncate", "true")
        theta = rope_base(settings, "rope.freq_base_swa", base or full["rope_theta"])
        local = {"rope_type": "default", "rope_theta": theta}
        if settings.number("rope.scaling.attn_factor", 1) != 1:
            local = scaled(settings, local, config["head_dim"], 1.0)
        return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}

    def write(config: Config) -> Keys:
        rope = config["rope_parameters"]
        return {"rope.freq_base_swa": float(rope.get("sliding_attention", rope)["rope_theta"])}

    return Rule(read, write)


ROPE = Rule(_read_whole, _write)
PARTIAL_ROPE = Rule(_read_partial, _write)
