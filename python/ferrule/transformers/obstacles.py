"""What keeps a decode step from being replayed. Each function returns a reason, or None."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ferrule.runtime import chosen_backend
from ferrule.transformers.extension import suits_kernels
from ferrule.transformers.layers import FusedLayer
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
        attention = getattr(layer, "self_attn", None)
        if not (isinstance(layer, FusedLayer) and isinstance(attention, ReplayableAttention) and attention.can_fuse()):
            return "a layer's attention is not Ferrule's"
        if not (attention.is_causal and getattr(decoder.config, "is_causal", True)):
            return "the attention is not causal"
    implementation = decoder.config._attn_implementation
    if implementation not in ("sdpa", "eager") and not implementation.startswith("flash_attention_"):
        return f"the attention is {implementation}"
    kinds = decoder.rotary_emb.rope_type
    if any(
        "dynamic" in kind or kind == "longrope" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds])
    ):
        return "the rotary frequencies change with the length"
    return None


def _in_cache(decoder: Any, cache: Any) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) != len(decoder.layers):
        return "the cache is no plain DynamicCache"
    for layer, stock in zip(decoder.layers, cache.layers, strict=True):
        slides = type(stock) is DynamicSlidingWindowLayer
        if not (type(stock) is DynamicLayer or (slides and 1 < stock.sliding_window == layer.self_attn.window)):
            return f"the cache has a {type(stock).__name__} that does not fit its layer"
        if not 0 < stock.get_seq_length() == cache.get_seq_length():
            return "the cache's layers differ in length"
        if not suits_kernels(stock.keys) or chosen_backend() == "native":
            return f"there are no kernels for {stock.keys.dtype} on {stock.keys.device}, or autocast is on"
    return None


def _in_inputs(inputs: dict[str, Any], cache: Any) -> str | None:
    for name, value in inputs.items():
        is_idle = value is None or value is False or (name == "token_type_ids" and not value.any())
        if name not in _STEP_INPUTS and not is_idle:
            return f"the step is given {name}"
    ids, positions, mask = (inputs.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    if ids is None or positions is None or ids.shape[1] != 1 or positions.dim() != 2 or positions.shape[1] != 1:
        return "the step is not one token with its position"
    if mask is not None and (not torch.is_tensor(mask) or mask.shape != (len(ids), cache.get_seq_length() + 1)):
        return "the mask is not one row for each sequence"
    return None


def obstacle_in_model(model: Any, generation_config: Any) -> str | None:
    decoder = model.get_decoder()
    if any(getattr(config, name, False) for name in _EXTRA_OUTPUTS for config in (decoder.config, generation_config)):
        return "more outputs than logits are asked for"
    return _in_modules(model) or _in_decoder(decoder)


def obstacle_in_step(model: Any, inputs: dict[str, Any], cache: Any) -> str | None:
    return _in_cache(model.get_decoder(), cache) or _in_inputs(inputs, cache)
