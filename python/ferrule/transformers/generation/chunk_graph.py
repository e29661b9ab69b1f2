"""A step of several tokens, recorded over the cache of a decode graph. It checks drafts, or reads a short prompt."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.recording import NotRecordableError, record_forward
from ferrule.transformers.generation.held_cache import HeldCache
from ferrule.transformers.generation.recorded_step import exposes_cache, last_hidden_states, record_step
from ferrule.transformers.modules.delta_states import Chunk

HIDDEN_INPUT = "previous_hidden_states"
"""What an MTP block takes for each token, besides its id."""


class ChunkGraph:
    """Takes up to `size` tokens. Padding fills the rest, and no real token sees it."""

    def __init__(
        self,
        model: Any,
        cache: HeldCache,
        step_inputs: dict[str, Any],
        cache_name: str,
        size: int,
        *,
        only_last: bool,
        with_hidden: bool,
    ) -> None:
        self.size, self._view = size, cache.view_for(size)
        ids = step_inputs["input_ids"]
        self._starts = torch.tensor([0, size], device=ids.device)
        self._last, self._count = self._starts.new_full([1], size - 1), size
        self._inputs = step_inputs | {cache_name: self._view.step_cache, "input_ids": ids.new_zeros(len(ids), size)}
        if step_inputs.get("position_ids") is not None:
            self._inputs["position_ids"] = self._view.positions
        if (hidden := step_inputs.get(HIDDEN_INPUT)) is not None:
            self._inputs[HIDDEN_INPUT] = hidden.new_zeros(len(hidden), size, hidden.shape[2])
        self._only_last = only_last and "logits_to_keep" in step_inputs
        if "logits_to_keep" in step_inputs:
            self._inputs["logits_to_keep"] = self._last if only_last else size
        chunk = Chunk(self._starts)
        for layer in self._view.step_cache.layers:
            layer.chunk = chunk

        watch: Any = last_hidden_states(model) if with_hidden else nullcontext([])
        with watch as states:
            self.recording, outputs = record_step([*model.modules()], self._inputs, self._view.recording())
        self._logits, self.hidden = outputs.logits, states[0] if states else None
        varying = [self._view.counters, self._starts, self._last, self._inputs["input_ids"]]
        varying += [self._inputs[HIDDEN_INPUT]] if hidden is not None else []
        self.recording.optimize(inputs=varying, outputs=[self._logits, *states, *chunk.inputs])
        is_general = not (exposes_cache(self.recording, cache.buffers) or self._view.clock.is_compared)
        if not is_general or self.recording.has_read_values or len(chunk.updates) != cache.recurrent_layers:
            raise NotRecordableError("a step of several tokens depends on the cache's length")
        with record_forward() as self.state_update:
            for update in chunk.updates:
                update()
        self._view.forget_buffers()
        chunk.updates.clear()

    def run(self, ids: Tensor, hidden: Tensor | None = None, ahead: int = 0) -> Tensor:
        """The tokens' logits. They follow the cache's by `ahead`, and it does not count them; but states take them."""
        count = ids.shape[1]
        self._view.follow(ahead)
        self._set_count(count)
        self._inputs["input_ids"][:, :count] = ids
        if hidden is not None:
            self._inputs[HIDDEN_INPUT][:, :count] = hidden
        self.recording.replay()
        return self._logits if self._only_last else self._logits[:, :count]

    def update_states(self, count: int) -> None:
        """Gives the recurrent states only the first tokens of the last run."""
        self._set_count(count)
        self.state_update.replay()

    def _set_count(self, count: int) -> None:
        if count != self._count:
            self._starts[1:].fill_(count)
            self._last.fill_(count - 1)
            self._count = count
