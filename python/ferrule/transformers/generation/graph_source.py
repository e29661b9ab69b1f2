"""Gives one call of `generate` a model's decode graph: the kept one if that can serve, and otherwise a new one."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ferrule.transformers.generation import kept_graphs
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.support import unsupported_model, unsupported_step

_counts_tokens: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

# Growing copies the cache, which takes as long as a few steps.
_LEAST_STEPS = 512
_CAPACITY_SHARE = 16


def steps_for(length: int, most: int | None) -> int:
    """How many steps a graph is to have room for, after `length` tokens."""
    steps = max(_LEAST_STEPS, length // _CAPACITY_SHARE)
    return steps if most is None else max(1, min(steps, most))


class GraphSource:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._kept = kept_graphs.take(model)
        self._state: kept_graphs.ModelState | None = None
        """Of the graph that is in use."""

    def drop_unless_for(self, sequences: int) -> None:
        """The prompt may need the memory of a graph that cannot serve."""
        if self._kept is not None and len(self._kept.graph.input_ids) != sequences:
            self._kept = None

    def peek(self) -> DecodeGraph | None:
        """The kept graph, which may no longer be valid."""
        return None if self._kept is None else self._kept.graph

    def is_valid(self, device: torch.device) -> bool:
        modules = dict(self._model.named_modules())
        kept = self._kept
        return (
            kept is not None
            and not unsupported_model(self._model, modules)
            and kept.state.holds([*modules.values()], device)
        )

    def use_kept(self) -> DecodeGraph:
        assert self._kept is not None
        graph, self._state, self._kept = self._kept.graph, self._kept.state, None
        return graph

    def find(self, inputs: dict[str, Any], name: str, length: int, steps: int, logits: Tensor) -> DecodeGraph | str:
        """A graph that holds the cache of these inputs, or the reason why there is none."""
        model, modules = self._model, dict(self._model.named_modules())
        if reason := unsupported_step(inputs, inputs.get(name), length, logits) or unsupported_model(model, modules):
            return reason
        listed = [*modules.values()]
        is_valid = self._kept is not None and self._kept.state.holds(listed, logits.device)
        if is_valid and (kept := self.use_kept()).start_again(inputs, length, steps):
            return kept
        kept = self._kept = None  # type: ignore[assignment]
        for counts_tokens in (True,) if model in _counts_tokens else (False, True):
            try:
                graph = DecodeGraph(listed, inputs, name, length, steps, counts_tokens)
            except Exception as error:  # The cache is as it was. If it is a real fault, the ordinary path meets it too.
                reason = str(error).partition("\n")[0] or type(error).__name__
                continue
            if counts_tokens:
                _counts_tokens[model] = True
            self._state = kept_graphs.ModelState(listed, logits.device) if graph.can_be_kept else None
            return graph
        return str(reason)

    def set_aside(self, graph: DecodeGraph) -> None:
        """The next `find` may give it a larger cache."""
        if graph.can_be_kept and self._state is not None:
            self._kept = kept_graphs.KeptGraph(graph, self._state)

    def finish(self, graph: DecodeGraph | None, is_cache_wanted: bool = False) -> None:
        """Keeps the graph for the model's next call."""
        if graph is not None and graph.can_be_kept and graph.let_go(is_cache_wanted):
            self.set_aside(graph)
        if self._kept is not None:
            kept_graphs.keep(self._model, self._kept)
