"""What keeps a decode step from being recorded. Each function returns the reason, or None."""

from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ferrule.runtime.backends import chosen_backend
from ferrule.transformers.generation.held_layers import grows, has_states
from ferrule.transformers.modules.replacement import Replacement, original_class_of, suits_kernels
from ferrule.transformers.private import attention_implementation, is_idle_hook
from ferrule.transformers.recognise.code import code_of

_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_MASKED_IMPLEMENTATIONS = ("ferrule", "ferrule_eager", "sdpa", "eager", None)


def _in_module(name: str, module: nn.Module) -> str | None:
    """A replay calls no Python, so code that may do more than call ops has to run."""
    hooks = module._forward_hooks.values()
    if "forward" in vars(module) or module._forward_pre_hooks or (hooks and not all(map(is_idle_hook, hooks))):
        return f"{name or 'the model'} has a hook or a patch"
    if isinstance(module, Replacement):
        module.form  # noqa: B018 - a change is probed now, and not within the recording
    return None


def unsupported_model(model: Any, modules: dict[str, nn.Module]) -> str | None:
    config = model.config.get_text_config()
    if any(getattr(config, name, False) for name in _EXTRA_OUTPUTS):
        return "more outputs than logits are asked for"
    if attention_implementation(config) not in _MASKED_IMPLEMENTATIONS:
        return f"the attention is {attention_implementation(config)}, and not sdpa or eager"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a hook on all modules"
    for kind in set(map(original_class_of, modules.values())):
        if unknown := code_of(kind).unknown:
            return f"{kind.__name__} calls {unknown[0]}, which may do more than call ops"
    return next(filter(None, (_in_module(*each) for each in modules.items())), None)


def _in_layer(layer: Any, length: int) -> str | None:
    if has_states(layer) and layer.record_past:
        return "the cache keeps the past of its states"
    if any(isinstance(each, DynamicLayer) for each in vars(layer).values()):
        return f"the cache has a {type(layer).__name__}, which reads another layer"
    if not grows(layer):
        return None
    if type(layer).update not in (DynamicLayer.update, DynamicSlidingWindowLayer.update) or layer.keys.dim() != 4:
        return f"the cache has a {type(layer).__name__}"
    if layer.get_seq_length() != length or getattr(layer, "sliding_window", 2) < 2:
        return "the cache's layers differ in length"
    return None


def unsupported_step(inputs: dict[str, Any], cache: Any, length: int, logits: Tensor) -> str | None:
    if cache is None:
        return "the model keeps no cache, or use_cache is off"
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return "the cache is no plain DynamicCache"
    if not suits_kernels(logits) or chosen_backend() == "native":
        return f"there are no kernels for {logits.dtype} on {logits.device}, or autocast is on"
    ids, positions, mask = (inputs.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    if ids is None or ids.shape[1:] != (1,) or (positions is not None and positions.is_floating_point()):
        return "the step is not one token with its position"
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(ids), length + 1)):
        return "the mask is not one row for each sequence"
    if name := next((name for name in _EXTRA_OUTPUTS if inputs.get(name)), None):
        return f"the step is given {name}"
    return next(filter(None, (_in_layer(layer, length) for layer in cache.layers)), None)
