"""Takes the steps of one call of `generate`: replayed where that is possible, and otherwise by calling the model."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ferrule.transformers import private
from ferrule.transformers.generation import kept_graphs
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.held_layers import grows
from ferrule.transformers.generation.support import unsupported_model, unsupported_step

_log = logging.getLogger("ferrule")
_told: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_counts_tokens: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

# A new graph copies the cache and records again, which takes as long as a few steps.
_LEAST_STEPS = 512
_CAPACITY_SHARE = 16


def tell_no_replay(model: Any, reason: str) -> None:
    """A warning the first time for each model."""
    told = _told.setdefault(model, set())
    _log.log(logging.INFO if reason in told else logging.WARNING, "generate does not replay its steps: %s", reason)
    told.add(reason)


class Stepper:
    def __init__(self, model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._config, self._kwargs = model, config, model_kwargs
        self._graph: DecodeGraph | None = None
        self._state: kept_graphs.ModelState | None = None
        self._kept = kept_graphs.take(model)
        self._reason: str | None = None
        self._is_launched = False
        self._replayed = 0  # Steps that `_kwargs` does not show yet.
        self._has_usual_inputs = private.has_usual_inputs(model) and not model.is_remote_code()

    @property
    def cache(self) -> Any:
        return self._kwargs.get(self._cache_name)

    @property
    def _cache_name(self) -> str:
        return next((name for name in private.CACHE_NAMES if self._kwargs.get(name) is not None), "")

    @property
    def _is_cache_wanted(self) -> bool:
        return self._config.return_dict_in_generate or private.is_callers_cache(self.cache)

    def prefill(self, input_ids: Tensor) -> Tensor:
        if self._kept is not None and not self._kept.graph.cache.has_room_for(*input_ids.shape):
            self._kept = None  # The prompt may need its memory.
        return self._note(private.prefill(self._model, input_ids, self._config, self._kwargs))

    def launch_early(self, input_ids: Tensor) -> None:
        """Keeps a GPU busy while the host learns whether the step is wanted. If it is not, no trace is left."""
        graph = self._graph
        if graph is None or not input_ids.is_cuda or graph.steps_left <= 0:
            return
        if not (self._is_cache_wanted and graph.cache.has_states):
            self._launch(input_ids)

    def step(self, input_ids: Tensor) -> Tensor:
        """The logits of the token after these."""
        if self._graph is not None and not self._is_launched:
            self._launch(input_ids)
        if self._graph is None:
            inputs = self._inputs(input_ids)
            if self._reason is None:
                self._give_up(self._record(inputs, input_ids.shape[1]))
            if self._graph is None:
                return self._note(self._model(**inputs, return_dict=True))
            self._graph.launch({})
        self._is_launched = False
        self._replayed += 1
        logits = self._graph.finish()
        if private.is_callers_cache(self.cache):  # A callback may look at it.
            self._graph.cache.show()
        return logits

    def finish(self) -> None:
        """After the last step. The graph is kept for the model's next call."""
        graph = self._graph
        if graph is not None and graph.can_be_kept and self._state is not None:
            if private.is_callers_cache(self.cache) and not graph.cache.is_shown():
                return
            if self._is_cache_wanted:
                self.close()
            graph.cache.let_go(self._is_cache_wanted)
            self._graph, self._kept = None, kept_graphs.KeptGraph(graph, self._state)
        if self._kept is not None:
            kept_graphs.keep(self._model, self._kept)

    def close(self) -> None:
        """Leaves the cache up to date."""
        if self._graph is not None:
            self._catch_up()
            if not private.is_callers_cache(self.cache):
                self._graph.cache.show()
            self._graph = None

    def _launch(self, input_ids: Tensor) -> None:
        graph = self._graph
        assert graph is not None
        if private.is_callers_cache(self.cache) and not graph.cache.is_shown():
            return self._give_up("the cache was changed between steps")
        inputs = {"input_ids": input_ids[:, -1:]}
        if not self._has_usual_inputs:
            inputs = self._inputs(input_ids, **{self._cache_name: graph.cache.step_cache})
        if graph.steps_left == 0 or not (self._has_usual_inputs or graph.takes(inputs)):
            return self.close()
        graph.launch(inputs)
        self._is_launched = True
        return None

    def _note(self, outputs: Any) -> Tensor:
        self._kwargs = private.advanced_kwargs(self._model, outputs, self._kwargs, 1)
        self._logits = outputs.logits[:, -1]
        return self._logits

    def _catch_up(self) -> None:
        if self._graph is not None and self._replayed > 0:
            cache = {self._cache_name: self.cache}
            self._kwargs = (
                private.advanced_kwargs(self._model, self._graph.outputs, self._kwargs, self._replayed) | cache
            )
            self._replayed = 0

    def _inputs(self, input_ids: Tensor, **others: Any) -> dict[str, Any]:
        self._catch_up()
        length = 1 if self._kwargs["use_cache"] else None
        return self._model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=length, **self._kwargs | others
        )

    def _give_up(self, reason: str | None) -> None:
        if reason is not None:
            self.close()
            self._reason = reason
            tell_no_replay(self._model, reason)

    def _starts_again(self, modules: list[Any], inputs: dict[str, Any], length: int, steps: int) -> bool:
        kept, self._kept = self._kept, None
        if kept is None or not kept.state.holds(modules, self._logits.device):
            return False
        if kept.graph.start_again(inputs, length, steps):
            self._graph, self._state = kept.graph, kept.state
        return self._graph is not None

    def _record(self, inputs: dict[str, Any], tokens: int) -> str | None:
        model, cache, name = self._model, self.cache, self._cache_name
        if cache is not None and inputs.get(name) is not cache:  # This step starts the cache anew.
            return None
        mask = inputs.get("attention_mask")
        lengths = (layer.get_seq_length() for layer in getattr(cache, "layers", ()) if grows(layer))
        length = next(lengths, mask.shape[-1] - 1 if isinstance(mask, Tensor) else tokens - 1)
        modules = dict(model.named_modules())
        if reason := unsupported_step(inputs, cache, length, self._logits) or unsupported_model(model, modules):
            return reason
        steps = max(_LEAST_STEPS, length // _CAPACITY_SHARE)
        if self._config.max_length is not None:
            steps = max(1, min(steps, self._config.max_length - tokens))
        if self._starts_again([*modules.values()], inputs, length, steps):
            return None
        reasons = []
        for counts_tokens in (True,) if model in _counts_tokens else (False, True):
            try:
                self._graph = DecodeGraph([*modules.values()], inputs, name, length, steps, counts_tokens)
            except Exception as error:  # The cache is as it was. If it is a real fault, the ordinary path meets it too.
                reasons.append(str(error).partition("\n")[0] or type(error).__name__)
                continue
            if counts_tokens:
                _counts_tokens[model] = True
            if self._graph.can_be_kept:
                self._state = kept_graphs.ModelState([*modules.values()], self._logits.device)
            return None
        return reasons[-1]
