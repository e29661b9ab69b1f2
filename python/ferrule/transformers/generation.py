"""Makes `generate` replay its decode steps. The loop, with its sampling and stopping, stays Transformers' own."""

import logging
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from ferrule.transformers.families import FAMILY_OF_MODULE
from ferrule.transformers.obstacles import CACHE_NAMES, obstacle_in_model, obstacle_in_step
from ferrule.transformers.stretch import Stretch

_log = logging.getLogger("ferrule")
_NO_REPLAY = "generate does not replay its steps: %s"

# A new stretch copies the cache and records again, which takes as long as a few steps.
_LEAST_ROOM = 512
_ROOM_SHARE = 16


_pending = threading.local()


class ReplayHooks:
    """Before its loop, `generate` asks the model whether it has a faster call for the steps, and then for that call.

    These answer for one model, which so keeps its class. Stored pickles name this class and its methods.
    """

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's memory until the next collection.

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayHooks, (self._model(),)

    def has_faster_call(self, model_kwargs: dict[str, Any], config: Any) -> bool:
        model, caller = self._model(), sys._getframe(1)
        _pending.stepper = None
        if model is None:  # A shallow copy has outlived it.
            return False
        if type(model)._valid_auto_compile_criteria(model, model_kwargs, config):
            return True
        # Only the loop for greedy search and sampling is known to add one unmasked token at a time. An assistant
        # takes too few steps.
        is_plain_loop = (
            caller.f_code.co_name == "_sample" and caller.f_globals["__name__"] == GenerationMixin.__module__
        )
        if not is_plain_loop or caller.f_locals["self"] is not model or config.is_assistant:
            return False
        if (obstacle := obstacle_in_model(model, config)) is not None:
            _log.info(_NO_REPLAY, obstacle)
            return False
        _pending.stepper = _Stepper(model, config.max_length)
        return True

    def faster_call(self, *arguments: Any, **named: Any) -> Any:
        model: Any = self._model()
        return vars(_pending).pop("stepper", None) or type(model).get_compiled_call(model, *arguments, **named)


def install_replay(model: Any) -> None:
    hooks = ReplayHooks(model)
    vars(model).setdefault("_valid_auto_compile_criteria", hooks.has_faster_call)
    vars(model).setdefault("get_compiled_call", hooks.faster_call)


class _Stepper:
    """Takes the decode steps of one call of `generate`."""

    def __init__(self, model: Any, max_length: int | None) -> None:
        self._model = model
        self._max_length = max_length
        self._stretch: Stretch | None = None
        self._obstacle: str | None = None
        is_gemma = FAMILY_OF_MODULE[type(model).__module__].norms_branches
        self._cap = getattr(model.config, "final_logit_softcapping", None) if is_gemma else None

    def __call__(self, **inputs: Any) -> Any:
        cache_name = next((name for name in CACHE_NAMES if name in inputs), CACHE_NAMES[0])
        if self._obstacle is None:
            self._obstacle = self._prepare(inputs, inputs.get(cache_name))
            if self._obstacle is not None:
                self._stretch = None
                _log.info(_NO_REPLAY, self._obstacle)
        if self._stretch is None:
            return self._model(**inputs)
        logits = self._capped(self._stretch.step(inputs["input_ids"]))
        return CausalLMOutputWithPast(logits=logits, **{cache_name: inputs[cache_name]})

    def _prepare(self, inputs: dict[str, Any], cache: Any) -> str | None:
        if self._stretch is not None:
            if not self._stretch.holds_cache():
                return "the cache was changed between steps"
            if self._stretch.steps_left > 0:
                return None
        self._stretch = None
        if (obstacle := obstacle_in_step(self._model, inputs, cache)) is not None:
            return obstacle
        length = int(cache.get_seq_length())
        room = max(_LEAST_ROOM, length // _ROOM_SHARE)
        if self._max_length is not None and self._max_length > length + 1:
            room = min(room, self._max_length - length - 1)
        decoder, head = self._model.get_decoder(), self._model.get_output_embeddings()
        try:
            self._stretch = Stretch(decoder, head, cache, inputs["position_ids"], inputs.get("attention_mask"), room)
        except RuntimeError as error:  # Nothing has run. If it is a real fault, the ordinary path meets it too.
            return str(error)
        return None

    def _capped(self, logits: Tensor) -> Tensor:
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap
