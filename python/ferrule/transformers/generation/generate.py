"""Gives `generate` Ferrule's loop for greedy search and sampling, through `custom_generate`."""

import copy
import functools
import inspect
from typing import Any

from transformers import DynamicCache, GenerationMixin, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from ferrule.transformers import private
from ferrule.transformers.generation.draft_options import WITHOUT_DRAFTS, drafter_for, unsupported_drafts
from ferrule.transformers.generation.finite import RefuseNan
from ferrule.transformers.generation.kept_graphs import drop_when_weights_move
from ferrule.transformers.generation.loop import decode
from ferrule.transformers.generation.stepper import tell_no_replay
from ferrule.transformers.overrides import override

_POSITIONAL = [*inspect.signature(GenerationMixin.generate).parameters][1:-1]
# Transformers' own loop serves these.
_OTHER_LOOPS = ("custom_generate", "synced_gpus")
_OTHER_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "is_assistant")


def _settings(model: Any, named: dict[str, Any]) -> Any:
    """The call's options come before those of its config, and those before the model's."""
    config = copy.copy(model.generation_config)
    given = getattr(named.get("generation_config"), "__dict__", {})
    vars(config).update({name: value for name, value in given.items() if value is not None}, **named)
    return config


def _unsupported_call(model: Any, config: Any, named: dict[str, Any]) -> str | None:
    given = [name for name in _OTHER_LOOPS if named.get(name) not in (None, False)]
    given += [name for name in _OTHER_SETTINGS if getattr(config, name, None)]
    if given:
        return f"{given[0]} is set"
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    is_static = any(
        getattr(each, "is_compileable", False) and type(each) is not DynamicCache for each in named.values()
    )
    if is_static or config.cache_implementation not in (None, "dynamic", "hybrid"):
        return "the cache is no plain DynamicCache"
    if config.stop_strings and "tokenizer" not in named:
        return "stop_strings needs a tokenizer"
    if reason := unsupported_drafts(model, config):
        return reason
    plain = copy.copy(config)
    vars(plain).update(WITHOUT_DRAFTS)
    mode = plain.get_generation_mode()
    return None if mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) else f"the mode is {mode.value}"


def _without_drafts(named: dict[str, Any]) -> dict[str, Any]:
    """Otherwise Transformers would set up the cache for its own assisted loop."""
    if named.get("generation_config") is None:
        return WITHOUT_DRAFTS
    config = copy.copy(named["generation_config"])
    vars(config).update(WITHOUT_DRAFTS)
    return {"generation_config": config} | {name: value for name, value in WITHOUT_DRAFTS.items() if name in named}


def generate(model: Any, *arguments: Any, **named: Any) -> Any:
    """Stored pickles name this function."""
    original = functools.partial(type(model).generate, model)
    if len(arguments) > len(_POSITIONAL) or not named.keys().isdisjoint(_POSITIONAL[: len(arguments)]):
        return original(*arguments, **named)  # It names the mistake.
    named = dict(zip(_POSITIONAL, arguments, strict=False)) | named
    config = _settings(model, named)
    if reason := _unsupported_call(model, config, named):
        tell_no_replay(model, reason)
        if config.cache_implementation != "paged" and not isinstance(named.get("custom_generate"), str):
            named["logits_processor"] = LogitsProcessorList([RefuseNan(model), *(named.get("logits_processor") or ())])
        return original(**named)
    # A custom loop is given neither the tokenizer nor the streamer.
    if config.stop_strings:
        criteria = [
            StopStringCriteria(named["tokenizer"], config.stop_strings),
            *(named.get("stopping_criteria") or ()),
        ]
        named |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
    if (drafter := drafter_for(model, config)) is not None:
        named.pop("assistant_model", None)
        named |= _without_drafts(named)
    loop = functools.partial(decode, streamer=named.get("streamer"), drafter=drafter)
    return original(**named | {"custom_generate": loop})


def install_generate(model: Any) -> None:
    if private.has_usual_loop(type(model)):
        override(model, "generate", generate)
        drop_when_weights_move(model)
