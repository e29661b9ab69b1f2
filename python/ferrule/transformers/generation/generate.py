"""Gives `generate` Ferrule's loop for greedy search and sampling, through `custom_generate`."""

import functools
import inspect
from typing import Any

from transformers import DynamicCache, GenerationMixin, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from ferrule.transformers.generation.finite import RefuseNan
from ferrule.transformers.generation.loop import decode
from ferrule.transformers.overrides import override

_POSITIONAL = [*inspect.signature(GenerationMixin.generate).parameters][1:-1]
# Transformers' own loop serves these.
_OTHER_LOOPS = ("custom_generate", "assistant_model", "synced_gpus")
_OTHER_OUTPUTS = ("output_attentions", "output_hidden_states", "token_healing")


def _is_plain(model: Any, config: Any, named: dict[str, Any]) -> bool:
    if any(named.get(name) not in (None, False) for name in _OTHER_LOOPS) or model.config.is_encoder_decoder:
        return False
    if any(getattr(config, name, None) for name in _OTHER_OUTPUTS) or config.is_assistant:
        return False
    if config.cache_implementation not in (None, "dynamic") or (config.stop_strings and "tokenizer" not in named):
        return False
    is_compiled = any(
        getattr(each, "is_compileable", False) and type(each) is not DynamicCache for each in named.values()
    )
    return not is_compiled and config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)


def generate(model: Any, *arguments: Any, **named: Any) -> Any:
    """Stored pickles name this function."""
    stock = functools.partial(type(model).generate, model)
    if len(arguments) > len(_POSITIONAL) or not named.keys().isdisjoint(_POSITIONAL[: len(arguments)]):
        return stock(*arguments, **named)  # It names the mistake.
    named = dict(zip(_POSITIONAL, arguments, strict=False)) | named
    options = {name: value for name, value in named.items() if name not in _POSITIONAL}
    config, _ = model._prepare_generation_config(named.get("generation_config"), **options)
    if not _is_plain(model, config, named):
        if config.cache_implementation != "paged" and not isinstance(named.get("custom_generate"), str):
            named["logits_processor"] = LogitsProcessorList([RefuseNan(model), *(named.get("logits_processor") or ())])
        return stock(**named)
    # A custom loop is given neither the tokenizer nor the streamer.
    if config.stop_strings:
        criteria = [
            StopStringCriteria(named["tokenizer"], config.stop_strings),
            *(named.get("stopping_criteria") or ()),
        ]
        named |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
    return stock(**named | {"custom_generate": functools.partial(decode, streamer=named.get("streamer"))})


def install_generate(model: Any) -> None:
    kind = type(model)
    if kind.generate is GenerationMixin.generate and kind._sample is GenerationMixin._sample:
        override(model, "generate", generate)
