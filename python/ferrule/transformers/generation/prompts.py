"""Replays a short prompt. Calling the model for one takes longer in Python than in the kernels."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ferrule.runtime.tracing import Untraced
from ferrule.transformers import private
from ferrule.transformers.generation.confirmation import check_logits
from ferrule.transformers.generation.decode_graph import DecodeGraph
from ferrule.transformers.generation.graph_source import GraphSource

# Of all sequences. A recording keeps every intermediate result.
_MOST_TOKENS = 64
# What a CPU's thread computes while Python runs one layer.
_SPARE_MULTIPLICATIONS = 40e6
_PLAIN_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}


def _padded_size(model: Any, ids: Tensor) -> int | None:
    """None if a replay would not pay."""
    sequences, tokens = ids.shape
    size, config = 1 << (tokens - 1).bit_length(), model.config.get_text_config()
    wasted = sequences * (size - tokens) * 12 * getattr(config, "hidden_size", 1 << 16) ** 2
    pays = not ids.is_cpu or wasted <= _SPARE_MULTIPLICATIONS * torch.get_num_threads()
    fits = sequences * size <= _MOST_TOKENS and size <= (getattr(config, "max_position_embeddings", None) or size)
    return size if tokens > 0 and pays and fits else None


def _is_plain(graph: DecodeGraph, ids: Tensor, arguments: dict[str, Any], name: str) -> bool:
    """Only tokens, with consecutive positions and no padding, for a cache that is new."""
    given = {key: value for key, value in arguments.items() if value is not None}
    cache, mask, positions = given.pop(name, None), given.get("attention_mask"), given.get("position_ids")
    if type(cache) is not DynamicCache or private.is_callers_cache(cache) or not given.keys() <= _PLAIN_ARGUMENTS:
        return False
    if not (graph.takes_chunks and graph.cache.can_hold_new(cache) and given.get("use_cache")):
        return False
    if ids.device != graph.logits.device or not (mask is None or (mask.shape == ids.shape and mask.all())):
        return False
    if positions is None:
        return graph.cache.positions.numel() == 0
    return positions.shape == (*graph.cache.positions.shape[:-1], ids.shape[1]) and bool((positions.diff() == 1).all())


class ShortPrompt:
    """A size of prompt is recorded when it comes again, and replayed once a replay has given the model's logits."""

    def __init__(self, model: Any, source: GraphSource, ids: Tensor, positions: Tensor | None, size: int) -> None:
        self._model, self._source, self._ids, self._size = model, source, ids, size
        self._positions = ids[:0, :1] if positions is None else positions[..., :1]

    @classmethod
    def find(
        cls, model: Any, source: GraphSource, ids: Tensor, arguments: dict[str, Any], cache_name: str
    ) -> "ShortPrompt | None":
        graph, size = source.peek(), _padded_size(model, ids)
        if graph is None or size is None or graph.prompt_sizes.get(size) == "refused":
            return None
        if not _is_plain(graph, ids, arguments, cache_name) or not source.is_valid(ids.device):
            return None
        return cls(model, source, ids, arguments.get("position_ids"), size)

    def replay(self, cache: Any, steps: int) -> Tensor | None:
        """The last token's logits. The kept graph then holds the cache."""
        graph = self._source.peek()
        return self._run(graph, cache, steps) if graph and graph.prompt_sizes.get(self._size) == "confirmed" else None

    def learn(self, expected: Tensor) -> None:
        """After the model itself has read the prompt."""
        graph = self._source.peek()
        if graph is None or not graph.can_be_kept:
            return
        # One token needs no new recording.
        if self._size > 1 and self._size not in graph.prompt_sizes:
            graph.prompt_sizes[self._size] = "seen"
            return
        graph.prompt_sizes[self._size] = "refused"
        try:
            with Untraced():
                logits = self._run(graph, DynamicCache(), 1)
                if logits is None:
                    return
                check_logits(self._model, logits, expected, lambda: self._model(self._ids).logits[:, -1])
            graph.prompt_sizes[self._size] = "confirmed"
        except Exception:  # The model goes on reading such prompts itself.
            return

    def _run(self, graph: DecodeGraph, cache: Any, steps: int) -> Tensor | None:
        tokens = self._ids.shape[1]
        if not graph.start_new(cache, max(self._size, tokens + steps), self._positions):
            return None
        if self._size == 1:
            graph.launch({"input_ids": self._ids})
            logits = graph.logits
        else:
            logits = graph.chunk(self._model, self._size, only_last=True).run(self._ids)[:, -1]
        graph.advance(tokens)
        return logits
