"""The private parts of Transformers 5.17 to 5.27 that Ferrule relies on. tests/python/test_private.py checks each."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.core_model_loading import revert_weight_conversion
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.continuous_batching import PagedAttentionCache

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""Later releases have only the first."""
OUTPUT_CACHE_NAME = next(
    each.name for each in dataclasses.fields(GenerateDecoderOnlyOutput) if each.name in CACHE_NAMES
)
LINEAR_COUNT = "cumulative_length_linear"
"""Only later releases count a recurrent layer's tokens."""
_ROPE_SWITCH_NAMES = {
    *("hasattr", "config", "shape", "original_max_position_embeddings", "get_seq_length"),
    *("super", "prepare_inputs_for_generation"),
}


def attention_implementation(config: Any) -> str | None:
    """Layers ask in every call, and a config's own look-up of the property takes microseconds."""
    if torch.compiler.is_compiling():  # PyTorch 2.11 cannot trace the short cut.
        return None if config is None else config._attn_implementation
    return None if config is None else object.__getattribute__(config, "__dict__").get("_attn_implementation_internal")


def set_attention_implementation(config: Any, name: str) -> None:
    """Of this config alone. The public setters change its sub-configs too."""
    config._attn_implementation_internal = name


def has_usual_loop(kind: Any) -> bool:
    return getattr(kind, "generate", None) is GenerationMixin.generate and kind._sample is GenerationMixin._sample


def has_usual_inputs(model: Any, lengths: range | None = None) -> bool:
    """Each step's inputs are the last token and the next position, for sequences of these lengths or of any."""
    prepare, update = (
        getattr(each, "__func__", None)
        for each in (model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation)
    )
    if update is not GenerationMixin._update_model_kwargs_for_generation:
        return False
    if lengths is not None and _only_switches_rope(prepare):
        return getattr(model.config, "original_max_position_embeddings", -1) + 1 not in lengths
    return prepare is GenerationMixin.prepare_inputs_for_generation


def _only_switches_rope(prepare: Any) -> bool:
    """Models with LongRoPE, such as Phi-3, drop their cache at the one length where its frequencies change."""
    is_built_in = getattr(prepare, "__module__", "").startswith("transformers.models.")
    return is_built_in and set(inspect.unwrap(prepare).__code__.co_names) == _ROPE_SWITCH_NAMES


def pad_token(generation_config: Any) -> Tensor:
    return generation_config._pad_token_tensor


def prefill(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, generation_config, model_kwargs)


def advanced_kwargs(model: Any, outputs: Any, model_kwargs: dict[str, Any], tokens: int) -> dict[str, Any]:
    options = {} if tokens == 1 else {"num_new_tokens": tokens}
    return model._update_model_kwargs_for_generation(outputs, model_kwargs, **options)


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def has_block_tables() -> bool:
    """Continuous batching can hand its paged cache to any attention function. Release 5.17 cannot."""
    return "kwargs" in inspect.signature(PagedAttentionCache.update).parameters


def use_block_tables(manager: Any, columns: int | None) -> None:
    """Transformers turns them on only for FlashAttention. Longer requests take the path of prompts."""
    if manager.batch_processor is None:
        pages = -(-manager.model.config.max_position_embeddings // manager.continuous_batching_config.page_size)
        manager.continuous_batching_config.max_blocks_per_request = pages if columns is None else columns


def restore_when_stopped(manager: Any, implementation: str) -> None:
    manager._original_attn_impl = implementation


def as_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names and in the shapes that the makers' checkpoints have."""
    return revert_weight_conversion(model, state)


def is_idle_hook(hook: Any) -> bool:
    """Transformers leaves its own in place after hidden states were asked for once."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
