"""Takes the steps of one call of `generate`: replayed where that is possible, and otherwise by calling the model."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ferrule.transformers.families import FAMILY_OF_MODULE
from ferrule.transformers.generation.decode_graph import Stretch
from ferrule.transformers.generation.support import CACHE_NAMES, obstacle_in_model, obstacle_in_step

_log = logging.getLogger("ferrule")

# A new stretch copies the cache and records again, which takes as long as a few steps.
_LEAST_ROOM = 512
_ROOM_SHARE = 16


class Stepper:
    def __init__(self, model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._config, self._kwargs = model, config, model_kwargs
        self._stretch: Stretch | None = None
        self._obstacle: str | None = None
        self._has_started = False
        self._replayed = 0  # Steps that `_kwargs` does not show yet.
        is_gemma = FAMILY_OF_MODULE[type(model).__module__].norms_branches
        self._cap = getattr(model.config, "final_logit_softcapping", None) if is_gemma else None
        self._give_up(obstacle_in_model(model, config))

    @property
    def cache(self) -> Any:
        return next((self._kwargs[name] for name in CACHE_NAMES if name in self._kwargs), None)

    def prefill(self, input_ids: Tensor) -> Tensor:
        return self._note(self._model._prefill(input_ids, self._config, self._kwargs))

    def start_early(self, input_ids: Tensor) -> None:
        """Keeps a GPU busy while the host learns whether the step is wanted. If it is not, no trace is left."""
        stretch = self._stretch
        if stretch is None or not input_ids.is_cuda or stretch.steps_left == 0 or not stretch.holds_cache():
            return
        is_kept = self._config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)
        if not (is_kept and stretch.has_states):
            stretch.launch(input_ids[:, -1:])
            self._has_started = True

    def step(self, input_ids: Tensor) -> Tensor:
        """The logits of the token after these."""
        if self._stretch is not None and not self._has_started:
            if not self._stretch.holds_cache():
                self._give_up("the cache was changed between steps")
            elif self._stretch.steps_left == 0:
                self._stretch = None
        if self._stretch is None:
            inputs = self._inputs(input_ids)
            if self._obstacle is None:
                self._give_up(self._record(inputs))
            if self._stretch is None:
                return self._note(self._model(**inputs, return_dict=True))
        if not self._has_started:
            self._stretch.launch(input_ids[:, -1:])
        self._has_started = False
        self._replayed += 1
        logits = self._stretch.finish()[:, -1]
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    def _note(self, outputs: Any) -> Tensor:
        self._kwargs = self._model._update_model_kwargs_for_generation(outputs, self._kwargs)
        return outputs.logits[:, -1]

    def _inputs(self, input_ids: Tensor) -> dict[str, Any]:
        if self._replayed > 0:
            update = self._model._update_model_kwargs_for_generation
            self._kwargs, self._replayed = update(ModelOutput(), self._kwargs, num_new_tokens=self._replayed), 0
        length = 1 if self._kwargs["use_cache"] else None
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=length, **self._kwargs)

    def _give_up(self, obstacle: str | None) -> None:
        if obstacle is not None:
            self._stretch, self._obstacle = None, obstacle
            _log.info("generate does not replay its steps: %s", obstacle)

    def _record(self, inputs: dict[str, Any]) -> str | None:
        cache, max_length = self.cache, self._config.max_length
        if (obstacle := obstacle_in_step(self._model, inputs, cache)) is not None:
            return obstacle
        length = int(cache.get_seq_length())
        room = max(_LEAST_ROOM, length // _ROOM_SHARE)
        if max_length is not None and max_length > length + 1:
            room = min(room, max_length - length - 1)
        decoder, head = self._model.get_decoder(), self._model.get_output_embeddings()
        try:
            self._stretch = Stretch(decoder, head, cache, inputs["position_ids"], inputs.get("attention_mask"), room)
        except RuntimeError as error:  # Nothing has run. If it is a real fault, the ordinary path meets it too.
            return str(error)
        return None
