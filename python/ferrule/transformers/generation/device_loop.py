"""Runs steps with no Python between them: a second recording chooses each token and hands it to the next step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.recording import record_forward
from ferrule.transformers.generation.choice import TokenChoice
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.host_copy import HostCopy

_append_tokens = torch.ops.ferrule_loop.append_tokens.default


class DeviceLoop:
    """At most `steps` steps after `input_ids`. `unfinished` is updated in place."""

    def __init__(
        self,
        graph: DecodeGraph,
        choice: TokenChoice,
        input_ids: Tensor,
        steps: int,
        unfinished: Tensor,
        stop_tokens: Tensor,
        pad: int,
    ) -> None:
        self._graph, self._steps = graph, steps
        self.history = input_ids.new_empty(steps, len(input_ids))
        self.done = 0
        """The rows of `history` that count."""
        self._goes_on = unfinished.new_ones(())
        self._stops = set(stop_tokens.tolist())
        self._open = [row for row, is_open in enumerate(unfinished.tolist()) if is_open]
        self.has_failed = False
        state = (
            graph.input_ids.copy_(input_ids[:, -1:]),
            self.history,
            input_ids.new_zeros(()),
            unfinished,
            self._goes_on,
        )
        with record_forward() as self._choosing:
            tokens = choice.choose(graph.logits, input_ids.shape[1])
            _append_tokens(*state, choice.seeds, choice.seen, graph.cache.counters, tokens, stop_tokens, pad)

    @property
    def has_ended(self) -> bool:
        return self.has_failed or not self._open

    def run(self, streamer: Any, may_run_ahead: bool) -> None:
        batches = self._on_cpu(streamer is not None) if self.history.is_cpu else self._on_gpu(may_run_ahead)
        for rows in batches:
            self.done += len(rows)
            by_sequence = rows.T.tolist()
            self.has_failed = any(min(by_sequence[index]) < 0 for index in self._open)
            self._open = [index for index in self._open if self._stops.isdisjoint(by_sequence[index])]
            if streamer is not None and not self.has_failed:
                streamer.put(rows[0].clone())
            if self.has_ended:
                return

    def _on_cpu(self, is_streamed: bool) -> Iterator[Tensor]:
        while (first := self.done) < self._steps:
            most = 1 if is_streamed else self._steps - first
            yield self.history[first : first + self._graph.recording.repeat(self._choosing, self._goes_on, most)]

    def _on_gpu(self, may_run_ahead: bool) -> Iterator[Tensor]:
        """The next step is queued while the host waits for a token. If it was not wanted, it changes nothing shown."""
        waiting: list[HostCopy] = []
        for row in self.history.split(1):
            self._graph.recording.replay()
            self._choosing.replay()
            waiting.append(HostCopy(row))
            if len(waiting) > may_run_ahead:
                yield waiting.pop(0).wait()
        yield from (each.wait() for each in waiting)
