"""What guesses the next tokens for speculative decoding: a search in the text so far, or a smaller model."""

from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from ferrule.transformers import private
from ferrule.transformers.generation.choice import TokenChoice
from ferrule.transformers.generation.chunk_graph import HIDDEN_INPUT
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.graph_source import GraphSource, steps_for
from ferrule.transformers.generation.recorded_step import last_hidden_states


class NoDraftsError(Exception):
    """The rest of the call takes plain steps."""


class Drafter(Protocol):
    most: int
    needs_hidden: bool

    def draft(self, ids: Tensor, hidden: Tensor | None, choice: TokenChoice) -> list[int]:
        """Up to `most` tokens after `ids [1, T]`. `hidden` has the model's states that came since the last draft."""
        ...

    def finish(self) -> None: ...


def has_positions(model: Any, count: int) -> bool:
    return count <= (getattr(model.config.get_text_config(), "max_position_embeddings", None) or count)


class PromptLookup:
    """Drafts what followed the latest earlier occurrence of the text's last tokens. A longer match comes first."""

    needs_hidden = False

    def __init__(self, most: int, longest_match: int, vocabulary: int) -> None:
        self.most, self._longest, self._vocabulary = most, longest_match, vocabulary
        self._tokens: list[int] = []
        self._sequels: dict[tuple[int, ...], int] = {}

    def draft(self, ids: Tensor, hidden: Tensor | None, choice: TokenChoice) -> list[int]:
        tokens = self._tokens
        for token in ids[0, len(tokens) :].tolist():
            for size in range(1, min(self._longest, len(tokens)) + 1):
                self._sequels[tuple(tokens[-size:])] = len(tokens)
            tokens.append(token)
        matches = (self._sequels.get(tuple(tokens[-size:])) for size in range(self._longest, 0, -1))
        first = next(filter(None, matches), None)
        if first is None:
            return []
        sequel = tokens[first : first + self.most]
        # A match that reaches the end is a loop, which is likely to go on.
        return [min(sequel[index % len(sequel)], self._vocabulary - 1) for index in range(self.most)]

    def finish(self) -> None:
        pass


class ModelDrafter:
    """An assistant, or an MTP block, which also takes the hidden state that each token was chosen from."""

    def __init__(self, model: Any, most: int, needs_hidden: bool) -> None:
        self._model, self.most, self.needs_hidden = model, most, needs_hidden
        self._source: GraphSource | None = None
        self._graph: DecodeGraph | None = None
        self._cache = DynamicCache(config=model.config)
        self._read = 0
        """How many of the text's tokens it has passed. Its cache holds the last `_held` of them."""
        self._held = 0

    def draft(self, ids: Tensor, hidden: Tensor | None, choice: TokenChoice) -> list[int]:
        if not has_positions(self._model, ids.shape[1] + 2 * self.most + 1):
            raise NoDraftsError("they would pass the drafting model's last position")
        first = self._read if hidden is None else ids.shape[1] - hidden.shape[1]
        new = ids[:, first:].to(self._model.device)
        try:
            logits, state = (
                self._read_eagerly(new, hidden) if self._source is None else self._read_replayed(new, hidden)
            )
            self._read, self._held = ids.shape[1], self._held + new.shape[1]
            drafts = [choice.choose(logits.to(ids.device), self._read).clamp(min=0)]
            graph = self._graph_with_room(new[:, -1:], state, logits)
            graph.cache.save_states()
            step = graph.chunk(self._model, 1, with_hidden=self.needs_hidden)
            for ahead in range(1, self.most):
                logits, state = step.run(drafts[-1][:, None], state, ahead - 1)[:, 0], step.hidden
                drafts.append(choice.choose(logits.to(ids.device), self._read, ahead).clamp(min=0))
            graph.cache.restore_states()
        except RuntimeError as error:  # A fault of the drafts need not end the call.
            self._graph = None
            raise NoDraftsError(f"the drafting model's steps cannot be replayed: {error}".partition("\n")[0]) from error
        return torch.cat(drafts).tolist()

    def finish(self) -> None:
        if self._source is not None:
            self._source.finish(self._graph)

    def _inputs(self, ids: Tensor, hidden: Tensor | None) -> dict[str, Any]:
        positions = torch.arange(self._held, self._held + ids.shape[1], device=ids.device)[None]
        inputs = {"input_ids": ids, "position_ids": positions, private.OUTPUT_CACHE_NAME: self._cache}
        return inputs | {"use_cache": True, "logits_to_keep": 1} | ({} if hidden is None else {HIDDEN_INPUT: hidden})

    def _read_eagerly(self, ids: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor | None]:
        self._source = GraphSource(self._model)
        watch: Any = last_hidden_states(self._model) if self.needs_hidden else nullcontext([])
        with watch as states:
            logits = self._model(**self._inputs(ids, hidden), return_dict=True).logits
        return logits[:, -1], states[0][:, -1:] if states else None

    def _read_replayed(self, ids: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert self._graph is not None
        count = ids.shape[1]
        chunk = self._graph.chunk(self._model, 1 if count == 1 else self.most + 1, with_hidden=self.needs_hidden)
        logits = chunk.run(ids, hidden)[:, -1]
        self._graph.advance(count)
        return logits, None if chunk.hidden is None else chunk.hidden[:, count - 1 : count]

    def _graph_with_room(self, ids: Tensor, hidden: Tensor | None, logits: Tensor) -> DecodeGraph:
        assert self._source is not None
        if self._graph is not None and self._graph.steps_left <= self.most:
            self._graph.cache.show()
            self._source.set_aside(self._graph)
            self._graph = None
        if self._graph is None:
            steps = steps_for(self._held, None) + self.most
            found = self._source.find(self._inputs(ids, hidden), private.OUTPUT_CACHE_NAME, self._held, steps, logits)
            if isinstance(found, str) or not found.takes_chunks:
                raise RuntimeError(found if isinstance(found, str) else "it does not suit steps of several tokens")
            self._graph = found
        return self._graph
