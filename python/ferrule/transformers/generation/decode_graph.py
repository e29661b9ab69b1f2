"""A run of decode steps over fixed buffers: recorded once from the model's own modules, and then replayed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.recording import record
from ferrule.transformers.modules.delta_states import HeldStates
from ferrule.transformers.modules.norms import add_and_norm
from ferrule.transformers.modules.projections import apply_linear
from ferrule.transformers.replayable import Counters, ReplayableAttention


@dataclass
class _HeldLayer:
    """A stock cache layer, whose keys and values are kept as views of larger buffers."""

    stock: Any
    keys: Tensor
    values: Tensor
    filled: int
    shown: tuple[Tensor, ...] = ()

    @staticmethod
    def tokens_kept(stock: Any) -> int:
        return min(stock.keys.shape[2], stock.sliding_window - 1) if stock.is_sliding else stock.keys.shape[2]

    @classmethod
    def with_room(cls, stock: Any, room: int, attention: ReplayableAttention) -> "_HeldLayer":
        filled = cls.tokens_kept(stock)
        keys, values = attention.new_cache(stock.keys, filled + room)
        keys[:, :, :filled] = stock.keys[:, :, -filled:]
        values[:, :, :filled] = stock.values[:, :, -filled:]
        held = cls(stock, keys, values, filled)
        held.show()  # Frees the old ones, so that only one layer is in memory twice.
        return held

    def advance(self) -> None:
        self.filled += 1
        if self.stock.is_sliding:
            self.stock.cumulative_length += 1
        self.show()

    def show(self) -> None:
        stock = self.stock
        # Where the loop may undo a step, it wants one token more.
        count = min(self.filled, stock.sliding_window - 1 + stock.record_past) if stock.is_sliding else self.filled
        first = self.filled - count
        self.shown = stock.keys, stock.values = self.keys.narrow(2, first, count), self.values.narrow(2, first, count)

    def is_shown_by(self, stock: Any) -> bool:
        if stock is not self.stock:
            return False
        if stock.keys is self.shown[0] and stock.values is self.shown[1]:
            return True
        # Such a loop crops that token off again.
        return stock.is_sliding and all(
            now.is_set_to(shown[:, :, 1 - stock.sliding_window :])
            for now, shown in zip((stock.keys, stock.values), self.shown, strict=True)
        )


class Stretch:
    """Serves `room` steps, the first of which has these positions and this mask. The cache stays a stock one."""

    def __init__(self, decoder: Any, head: Any, cache: Any, positions: Tensor, mask: Tensor | None, room: int) -> None:
        self.steps_left = room
        self._cache = cache
        mixers = [layer.token_mixer for layer in decoder.layers]
        attending = {
            index: _HeldLayer.with_room(cache.layers[index], room, mixer)
            for index, mixer in enumerate(mixers)
            if isinstance(mixer, ReplayableAttention)
        }
        attention, keys = mixers[min(attending)], attending[min(attending)].keys
        sequences, device = len(keys), keys.device
        self._ids = torch.zeros(sequences, 1, dtype=torch.long, device=device)

        amounts = {layer.filled for layer in attending.values()}
        self._counters = Counters(1 + 2 * len(amounts) + len(mixers) - len(attending), sequences, device)
        rows = self._counters.new(0, room)[:, None]
        places = {n: attention.places(self._counters, _key_mask(mask, n, room), n, n + room) for n in amounts}
        self._layers = [attending.get(i) or HeldStates(stock, self._counters) for i, stock in enumerate(cache.layers)]
        caches = [
            held.step_cache
            if isinstance(held, HeldStates)
            else mixer.step_cache(held.keys, held.values, places[held.filled])
            for held, mixer in zip(self._layers, mixers, strict=True)
        ]
        # Before the three axes of an image's positions there may be the text's, which only masks use.
        first = positions.reshape(-1, *positions.shape[-2:])[-3:].expand(3, sequences, 1)
        future = (first if attention.family.turns_by_axes else first[0]) + torch.arange(room, device=device)
        kinds = [getattr(mixer, "layer_type", None) if mixer.family.turns_by_layer_type else None for mixer in mixers]
        tables = {
            kind: attention.angles_of(decoder.rotary_emb(keys, future, *filter(None, [kind]))) for kind in set(kinds)
        }

        with record() as self._recording:
            angles = {
                kind: [torch.embedding(table.flatten(0, 1), rows) for table in both] for kind, both in tables.items()
            }
            residual = decoder.embed_tokens(self._ids)
            normed = decoder.layers[0].input_layernorm(residual)
            next_norms = [*(layer.input_layernorm for layer in decoder.layers[1:]), decoder.norm]
            for layer, step_cache, kind, norm in zip(decoder.layers, caches, kinds, next_norms, strict=True):
                options = {"position_embeddings": angles[kind], layer.cache_name: step_cache}
                normed, residual = add_and_norm(norm, *layer.branches(normed, residual, options))
            self._logits = apply_linear(head, normed)

    def holds_cache(self) -> bool:
        """False once somebody else has changed it."""
        return all(held.is_shown_by(stock) for held, stock in zip(self._layers, self._cache.layers, strict=False))

    @property
    def has_states(self) -> bool:
        """A step that is launched changes them at once."""
        return any(isinstance(layer, HeldStates) for layer in self._layers)

    def launch(self, ids: Tensor) -> None:
        self._ids.copy_(ids)
        self._recording.replay()

    def finish(self) -> Tensor:
        """Shows the launched step in the cache. The next one overwrites the logits."""
        self._counters.advance()
        self.steps_left -= 1
        for layer in self._layers:
            layer.advance()
        return self._logits


def _key_mask(mask: Tensor | None, filled: int, room: int) -> Tensor | None:
    """From the model's mask, whose last column is the first new token's."""
    return (
        None
        if mask is None
        else torch.nn.functional.pad(mask[:, None, -1 - filled :].bool(), (0, room - 1), value=True)
    )
