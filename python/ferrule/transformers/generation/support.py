"""What keeps a decode step from being replayed. Each function returns a reason, or None."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ferrule.runtime.backends import chosen_backend
from ferrule.transformers.extension import suits_kernels
from ferrule.transformers.layers import FusedLayer
from ferrule.transformers.modules.delta_states import fits
from ferrule.transformers.modules.deltanet import FusedDeltaNet
from ferrule.transformers.replayable import ReplayableAttention

CACHE_NAMES = ("cache", "past_key_values")
_STEP_INPUTS = {
    "input_ids",
    "position_ids",
    "attention_mask",
    "use_cache",
    "logits_to_keep",
    "return_dict",
    *CACHE_NAMES,
    # Once the positions are given, these have no effect.
    "mm_token_type_ids",
    "image_grid_thw",
    "video_grid_thw",
}
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_STEP_METHODS = ("forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_KNOWN_PACKAGES = ("ferrule.", "torch.nn.", "transformers.")


def _has_foreign_hook(module: nn.Module) -> bool:
    # Transformers leaves its own in place after hidden states were asked for once. They are idle.
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _in_modules(model: Any) -> str | None:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a hook on all modules"
    for name, module in model.named_modules():
        if _has_foreign_hook(module) or any(method in vars(module) for method in _STEP_METHODS):
            return f"{name or 'the model'} has a hook or a patch"
        if not type(module).__module__.startswith(_KNOWN_PACKAGES):
            return f"{name} is a {type(module).__name__}, which may do more than call ops"
    return None


def _in_decoder(decoder: Any) -> str | None:
    for layer in decoder.layers:
        mixer = layer.token_mixer if isinstance(layer, FusedLayer) else None
        if not (isinstance(mixer, ReplayableAttention | FusedDeltaNet) and mixer.can_fuse()):
            return "a layer's attention is not Ferrule's"
        if not (getattr(mixer, "is_causal", True) and getattr(decoder.config, "is_causal", True)):
            return "the attention is not causal"
    if all(isinstance(layer.token_mixer, FusedDeltaNet) for layer in decoder.layers):
        return "no layer attends"
    implementation = decoder.config._attn_implementation
    if implementation not in ("sdpa", "eager") and not implementation.startswith("flash_attention_"):
        return f"the attention is {implementation}"
    ropes = decoder.config.rope_parameters
    if any(
        "dynamic" in rope["rope_type"] or rope.get("short_factor") != rope.get("long_factor")
        for rope in ([ropes] if "rope_type" in ropes else ropes.values())
    ):
        return "the rotary frequencies change with the length"
    return None


def _in_cache(decoder: Any, cache: Any, sequences: int) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) != len(decoder.layers):
        return "the cache is no plain DynamicCache"
    length = int(cache.get_seq_length())
    for layer, stock in zip(decoder.layers, cache.layers, strict=True):
        if isinstance(layer.token_mixer, FusedDeltaNet):
            if not (fits(stock, layer.token_mixer, sequences) and stock.has_previous_state[0]):
                return f"the cache has a {type(stock).__name__} that does not fit its layer"
            continue
        slides = type(stock) is DynamicSlidingWindowLayer
        if not (type(stock) is DynamicLayer or (slides and 1 < stock.sliding_window == layer.self_attn.window)):
            return f"the cache has a {type(stock).__name__} that does not fit its layer"
        if not 0 < stock.get_seq_length() == length:
            return "the cache's layers differ in length"
        if not suits_kernels(stock.keys) or chosen_backend() == "native":
            return f"there are no kernels for {stock.keys.dtype} on {stock.keys.device}, or autocast is on"
    return None


def _in_inputs(inputs: dict[str, Any], turns_by_axes: bool) -> str | None:
    for name, value in inputs.items():
        is_idle = value is None or value is False or (name == "token_type_ids" and not value.any())
        if name not in _STEP_INPUTS and not is_idle:
            return f"the step is given {name}"
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    axes = ((), (1,), (3,), (4,)) if turns_by_axes else ((),)
    has_position = (
        positions is not None and positions.dim() > 1 and positions.shape[-1] == 1 and positions.shape[:-2] in axes
    )
    if ids is None or ids.shape[1] != 1 or not has_position:
        return "the step is not one token with its position"
    return None


def _in_mask(mask: Any, sequences: int, cache: Any) -> str | None:
    if mask is not None and (not torch.is_tensor(mask) or mask.shape != (sequences, int(cache.get_seq_length()) + 1)):
        return "the mask is not one row for each sequence"
    return None


def obstacle_in_model(model: Any, generation_config: Any) -> str | None:
    decoder = model.get_decoder()
    if any(getattr(config, name, False) for name in _EXTRA_OUTPUTS for config in (decoder.config, generation_config)):
        return "more outputs than logits are asked for"
    return _in_modules(model) or _in_decoder(decoder)


def obstacle_in_step(model: Any, inputs: dict[str, Any], cache: Any) -> str | None:
    decoder = model.get_decoder()
    if (obstacle := _in_inputs(inputs, decoder.layers[0].token_mixer.family.turns_by_axes)) is not None:
        return obstacle
    sequences = len(inputs["input_ids"])
    return _in_cache(decoder, cache, sequences) or _in_mask(inputs.get("attention_mask"), sequences, cache)
