"""Speculative decoding: one step gives the logits after the last token and after each of some drafts.

The loop chooses every token from the model's own logits, as it does without drafts. While its tokens equal the drafts,
the next logits are already there. So drafts change the speed alone, also when tokens are sampled.
"""

from typing import Any

import torch
from torch import Tensor

from ferrule.transformers.generation.chunk_graph import ChunkGraph
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.drafters import Drafter, NoDraftsError, has_positions
from ferrule.transformers.generation.recorded_step import last_hidden_states
from ferrule.transformers.generation.stepper import Stepper, tell


class SpeculativeStepper(Stepper):
    def __init__(
        self, model: Any, config: Any, model_kwargs: dict[str, Any], prompt_length: int, drafter: Drafter
    ) -> None:
        super().__init__(model, config, model_kwargs, prompt_length)
        self._drafter, self._is_drafting = drafter, True
        self._spare_steps = drafter.most + 1
        self._chunk: ChunkGraph | None = None
        """Set while the tokens of its last run are being checked."""
        self._drafts: list[int] = []
        self._accepted = 0
        self._hidden: Tensor | None = None

    def prefill(self, input_ids: Tensor) -> Tensor:
        if not self._drafter.needs_hidden:
            return super().prefill(input_ids)
        with last_hidden_states(self._model) as states:
            logits = self._prefill_eagerly(input_ids)
        self._hidden = torch.cat(states, 1)
        return logits

    def launch_early(self, input_ids: Tensor) -> None:
        if not self._is_drafting:
            super().launch_early(input_ids)

    def graph_for_device_loop(self, input_ids: Tensor) -> DecodeGraph | None:
        return None if self._is_drafting else super().graph_for_device_loop(input_ids)

    def step(self, input_ids: Tensor) -> Tensor:
        if self._chunk is not None:
            if self._drafts[self._accepted :][:1] == input_ids[0, -1:].tolist():
                self._accepted += 1
                return self._checked[:, self._accepted]
            self._end_round()
        if self._is_drafting:
            try:
                self._start_round(input_ids)
            except NoDraftsError as error:
                self._is_drafting = False
                tell(self._model, f"generate goes on without drafts: {error}")
        return super().step(input_ids) if self._chunk is None else self._checked[:, 0]

    def finish(self) -> None:
        self._end_round()
        self._drafter.finish()
        super().finish()

    def close(self) -> None:
        self._end_round()
        super().close()

    def _start_round(self, input_ids: Tensor) -> None:
        if len(input_ids) > 1:
            raise NoDraftsError("there are several sequences")
        graph = self._graph_with_room(input_ids, self._spare_steps)
        if graph is None or not graph.takes_chunks:
            raise NoDraftsError("a step of several tokens cannot be replayed for this model and prompt")
        if not has_positions(self._model, graph.cache.clock.on_host + self._spare_steps):
            raise NoDraftsError("they would pass the model's last position")
        drafts = self._drafter.draft(input_ids, self._hidden, self.choice)
        if not drafts:
            return
        size = min(1 << len(drafts).bit_length(), self._spare_steps)
        ids = torch.cat([input_ids[:, -1:], input_ids.new_tensor([drafts])], 1).to(graph.input_ids)
        try:
            chunk = graph.confirmed_chunk(self._model, size, ids, with_hidden=self._drafter.needs_hidden)
        except Exception as error:  # As for a single step, the cache is as it was.
            raise NoDraftsError(str(error).partition("\n")[0]) from error
        graph.cache.save_states()
        self._checked = chunk.run(ids)
        self._chunk, self._drafts, self._accepted = chunk, drafts, 0

    def _end_round(self) -> None:
        """The cache keeps the tokens whose logits were used."""
        chunk, graph, kept = self._chunk, self._graph, self._accepted + 1
        if chunk is None or graph is None:
            return
        self._chunk, self._hidden = None, None if chunk.hidden is None else chunk.hidden[:, :kept]
        if self._accepted < len(self._drafts) and graph.cache.recurrent_layers:
            graph.cache.restore_states()
            chunk.update_states(kept)
        graph.cache.counters.add_(kept)
        self.count(kept)
