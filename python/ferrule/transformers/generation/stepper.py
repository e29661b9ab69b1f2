"""Takes the steps of one call of `generate`: replayed where that is possible, and otherwise by calling the model."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ferrule.transformers import private
from ferrule.transformers.generation.choice import TokenChoice
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.graph_source import GraphSource, steps_for
from ferrule.transformers.generation.held_layers import grows
from ferrule.transformers.generation.prompts import ShortPrompt

_log = logging.getLogger("ferrule")
_told: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def tell(model: Any, message: str) -> None:
    """A warning the first time for each model."""
    told = _told.setdefault(model, set())
    _log.log(logging.INFO if message in told else logging.WARNING, "%s", message)
    told.add(message)


def tell_no_replay(model: Any, reason: str) -> None:
    tell(model, f"generate does not replay its steps: {reason}")


class Stepper:
    choice: TokenChoice

    def __init__(self, model: Any, config: Any, model_kwargs: dict[str, Any], prompt_length: int) -> None:
        self._model, self._config, self._kwargs = model, config, model_kwargs
        self._source = GraphSource(model)
        self._graph: DecodeGraph | None = None
        self._reason: str | None = None
        self._is_launched = False
        self._replayed = 0  # Steps that `_kwargs` does not show yet.
        self._spare_steps = 0
        lengths = None if config.max_length is None else range(prompt_length + 1, config.max_length + 1)
        self._has_usual_inputs = private.has_usual_inputs(model, lengths) and not model.is_remote_code()

    @property
    def cache(self) -> Any:
        return self._kwargs.get(self._cache_name)

    @property
    def _cache_name(self) -> str:
        return next((name for name in private.CACHE_NAMES if self._kwargs.get(name) is not None), "")

    @property
    def _is_cache_wanted(self) -> bool:
        return self._config.return_dict_in_generate or private.is_callers_cache(self.cache)

    @property
    def may_run_ahead(self) -> bool:
        """Whether a step that turns out not to be wanted leaves no trace."""
        return self._graph is not None and not (self._is_cache_wanted and self._graph.cache.has_states)

    def prefill(self, input_ids: Tensor) -> Tensor:
        self._source.drop_unless_for(len(input_ids))
        prompt = None
        if self._has_usual_inputs and self._config.prefill_chunk_size is None:
            prompt = ShortPrompt.find(self._model, self._source, input_ids, self._kwargs, self._cache_name)
        steps = self._steps_after(input_ids.shape[1], input_ids.shape[1])
        if prompt is not None and (logits := prompt.replay(self.cache, steps)) is not None:
            self._graph, self._replayed, self._logits = self._source.use_kept(), 1, logits
            return logits
        logits = self._prefill_eagerly(input_ids)
        if prompt is not None:
            prompt.learn(logits)
        return logits

    def launch_early(self, input_ids: Tensor) -> None:
        """Keeps a GPU busy while the host learns whether the step is wanted."""
        if self._graph is not None and input_ids.is_cuda and self._graph.steps_left > 0 and self.may_run_ahead:
            self._launch(input_ids)

    def step(self, input_ids: Tensor) -> Tensor:
        """The logits of the token after these."""
        if self._graph is not None and not self._is_launched:
            self._launch(input_ids)
        if self._graph is None:
            inputs = self._inputs(input_ids)
            self._find_graph(inputs, input_ids.shape[1])
            if self._graph is None:
                return self._note(self._model(**inputs, return_dict=True))
            self._graph.launch({})
        self._is_launched = False
        self._graph.cache.counters.add_(1)
        self.count(1)
        return self._graph.logits

    def graph_for_device_loop(self, input_ids: Tensor) -> DecodeGraph | None:
        graph = self._graph_with_room(input_ids, 1)
        return graph if graph is not None and graph.needs_no_host else None

    def count(self, steps: int) -> None:
        """Steps that the graph has taken, and has added to its counters."""
        assert self._graph is not None
        self._graph.count(steps)
        self._replayed += steps
        if private.is_callers_cache(self.cache):  # A callback may look at it.
            self._graph.cache.show()

    def finish(self) -> None:
        """After the last step."""
        graph = self._graph
        if graph is not None and private.is_callers_cache(self.cache) and not graph.cache.is_shown():
            return
        if self._is_cache_wanted:
            self.close()
        self._graph = None
        self._source.finish(graph, self._is_cache_wanted)

    def close(self) -> None:
        """Leaves the cache up to date."""
        if self._graph is not None:
            self._catch_up()
            if not private.is_callers_cache(self.cache):
                self._graph.cache.show()
            self._graph = None

    def _prefill_eagerly(self, input_ids: Tensor) -> Tensor:
        return self._note(private.prefill(self._model, input_ids, self._config, self._kwargs))

    def _graph_with_room(self, input_ids: Tensor, steps: int) -> DecodeGraph | None:
        """For a caller that launches it. None unless the steps differ only in their token and position."""
        if not self._has_usual_inputs:
            return None
        self._check_graph(steps)
        if self._graph is None and self._reason is None:
            self._find_graph(self._inputs(input_ids), input_ids.shape[1])
        return self._graph

    def _check_graph(self, steps: int) -> None:
        graph = self._graph
        if graph is not None and private.is_callers_cache(self.cache) and not graph.cache.is_shown():
            self._give_up("the cache was changed between steps")
        elif graph is not None and graph.steps_left < steps:
            self.close()
            self._source.set_aside(graph)

    def _launch(self, input_ids: Tensor) -> None:
        self._check_graph(1)
        if (graph := self._graph) is None:
            return None
        inputs = {"input_ids": input_ids[:, -1:]}
        if not self._has_usual_inputs:
            inputs = self._inputs(input_ids, **{self._cache_name: graph.cache.step_cache})
            if not graph.takes(inputs):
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

    def _give_up(self, reason: str) -> None:
        self.close()
        self._reason = reason
        tell_no_replay(self._model, reason)

    def _steps_after(self, length: int, tokens: int) -> int:
        most = self._config.max_length
        return steps_for(length, None if most is None else most - tokens) + self._spare_steps

    def _find_graph(self, inputs: dict[str, Any], tokens: int) -> None:
        cache, name = self.cache, self._cache_name
        # A step that is given another cache starts anew.
        if self._reason is not None or (cache is not None and inputs.get(name) is not cache):
            return
        mask = inputs.get("attention_mask")
        lengths = (layer.get_seq_length() for layer in getattr(cache, "layers", ()) if grows(layer))
        length = next(lengths, mask.shape[-1] - 1 if isinstance(mask, Tensor) else tokens - 1)
        found = self._source.find(inputs, name, length, self._steps_after(length, tokens), self._logits)
        if isinstance(found, str):
            self._give_up(found)
        else:
            self._graph = found
