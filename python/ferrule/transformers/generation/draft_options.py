"""From the options of `generate` to a drafter. Their names are those of Transformers' assisted decoding."""

import inspect
from typing import Any

from ferrule.transformers import private
from ferrule.transformers.generation.drafters import Drafter, ModelDrafter, PromptLookup
from ferrule.transformers.modules.mtp import mtp_block_of

WITHOUT_DRAFTS = {"use_mtp": False, "prompt_lookup_num_tokens": None}

_USUAL_DRAFTS = 3
# With the token before them, the most that a recording fuses.
_MOST_DRAFTS = 63
_USUAL_MATCH = 3
_ASSISTANT_ARGUMENTS = {"position_ids", "logits_to_keep", private.OUTPUT_CACHE_NAME}


def _vocabulary(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def unsupported_drafts(model: Any, config: Any) -> str | None:
    """Why Transformers' own assisted loop must serve the call."""
    assistant: Any = getattr(config, "assistant_model", None)
    if assistant is None and not config.use_mtp and config.prompt_lookup_num_tokens is None:
        return None
    if not private.has_usual_inputs(model) or config.use_cache is False:
        return "drafts need a cache, and a model whose steps have the usual inputs"
    if config.prompt_lookup_num_tokens is not None:
        return None
    if config.use_mtp:
        return None if mtp_block_of(model) is not None else "ferrule.load has not read an MTP block for this model"
    if "generate" not in vars(assistant) or assistant.config.is_encoder_decoder:
        return "the assistant is no decoder that went through ferrule.load or ferrule.accelerate"
    if getattr(config, "assistant_tokenizer", None) is not None or _vocabulary(assistant) != _vocabulary(model):
        return "the assistant has another vocabulary"
    is_plain = inspect.signature(assistant.forward).parameters.keys() >= _ASSISTANT_ARGUMENTS  # type: ignore[union-attr]
    return None if is_plain and not getattr(config, "speculation_type", None) else "the assistant takes other inputs"


def _count(name: str, number: Any, default: int) -> int:
    if number is not None and (type(number) is not int or number < 1):
        raise ValueError(f"generate: {name} must be an integer of at least 1, got {number!r}")
    return min(number or default, _MOST_DRAFTS)


def drafter_for(model: Any, config: Any) -> Drafter | None:
    assistant = getattr(config, "assistant_model", None)
    if config.prompt_lookup_num_tokens is not None:
        most = _count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens, _USUAL_DRAFTS)
        longest = _count("max_matching_ngram_size", config.max_matching_ngram_size, _USUAL_MATCH)
        return PromptLookup(most, longest, _vocabulary(model))
    if config.use_mtp:
        most = _count("num_assistant_tokens", config.num_assistant_tokens, _USUAL_DRAFTS)
        return ModelDrafter(mtp_block_of(model), most, needs_hidden=True)
    if assistant is None:
        return None
    given = config.num_assistant_tokens
    given = assistant.generation_config.num_assistant_tokens if given is None else given
    return ModelDrafter(assistant, _count("num_assistant_tokens", given, _USUAL_DRAFTS), needs_hidden=False)
