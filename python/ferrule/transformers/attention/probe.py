"""Takes the place of a module's cache, mask and attention function, to see what its code gives them."""

import inspect
from typing import Any

from torch import Tensor

from ferrule.transformers.private import CACHE_NAMES
from ferrule.transformers.recognise.probe import Probe, require


class AttentionProbe:
    """As a mask it is no tensor, so code that computes with the mask fails."""

    new: tuple[Tensor, Tensor]
    held: tuple[Tensor, Tensor]
    heads: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]
    result: Tensor

    def __init__(self, probe: Probe, layer_index: int) -> None:
        self._probe, self._layer_index = probe, layer_index

    def update(self, keys: Tensor, values: Tensor, layer_index: int, *arguments: Any, **named: Any) -> Any:
        require(layer_index == self._layer_index and not hasattr(self, "new"))
        self.new = keys.clone(), values.clone()
        self.held = self._random(*keys.shape[:2], 5, keys.shape[3]), self._random(*values.shape[:2], 5, values.shape[3])
        return tuple(each.clone() for each in self.held)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        require(not hasattr(self, "heads"))
        self.heads, self.options = (q, keys, values), options
        self.result = self._random(len(q), q.shape[2], q.shape[1], values.shape[3])
        return self.result.clone()

    def _random(self, *shape: int) -> Tensor:
        return self._probe.unchecked(self._probe.random, *shape)

    def run(self, ops: tuple[str, ...], twin: Any, x: Tensor, embeddings: Any) -> tuple[Tensor, tuple[str, ...]]:
        """The module's result, and the names of its parameters."""
        names = tuple(
            name for name, each in inspect.signature(twin.forward).parameters.items() if each.kind != each.VAR_KEYWORD
        )
        given = {"hidden_states": x, "position_embeddings": embeddings, "attention_mask": self}
        given[next(name for name in CACHE_NAMES if name in names)] = self
        # Any other input may change what it computes.
        require(set(names) - {"position_ids", "cache_position", "use_cache"} == given.keys())
        result, _ = self._probe.run(ops, twin.forward, **dict.fromkeys(names) | given)
        return result, names


def named_arguments(names: tuple[str, ...], positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """The hidden states, the rotary embeddings, the mask, the cache, and what goes on to the attention function."""
    rest = dict(zip(names, positional, strict=False)) | named
    # No assignment expression in the generator, which PyTorch 2.11 cannot compile.
    caches = [rest.pop(name, None) for name in CACHE_NAMES]
    cache = next((each for each in caches if each is not None), None)
    x, embeddings, mask = (rest.pop(name, None) for name in ("hidden_states", "position_embeddings", "attention_mask"))
    return x, embeddings, mask, cache, rest
