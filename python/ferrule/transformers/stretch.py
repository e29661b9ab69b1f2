"""A run of decode steps over fixed buffers: recorded once from the model's own modules, and then replayed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ferrule.recording import record
from ferrule.transformers.attention import LayerCache
from ferrule.transformers.norms import add_and_norm
from ferrule.transformers.projections import apply_linear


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
    def with_room(cls, stock: Any, room: int) -> "_HeldLayer":
        filled = cls.tokens_kept(stock)
        sequences, heads, _, size = stock.keys.shape
        keys, values = (stock.keys.new_empty(sequences, heads, filled + room, size) for _ in range(2))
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
        self._layers = [_HeldLayer.with_room(layer, room) for layer in cache.layers]
        sequences, device = len(cache.layers[0].keys), cache.layers[0].keys.device
        self._ids = torch.zeros(sequences, 1, dtype=torch.long, device=device)

        # All that changes between steps but the ids, so that one addition advances it: the rows of the angles, and a
        # slot and a length for each amount of tokens that a layer holds.
        amounts = sorted({layer.filled for layer in self._layers})
        starts = [range(0, sequences * room, room), *([n + extra] * sequences for n in amounts for extra in (0, 1))]
        self._counters = torch.tensor([list(row) for row in starts], device=device)
        places = {
            amount: (self._counters[2 * i + 1, :, None], self._counters[2 * i + 2], _key_mask(mask, amount, room))
            for i, amount in enumerate(amounts)
        }
        future = positions.expand(sequences, 1) + torch.arange(room, device=device)
        kinds = [
            getattr(layer.self_attn, "layer_type", None) if layer.self_attn.family.turns_by_layer_type else None
            for layer in decoder.layers
        ]
        tables = {kind: decoder.rotary_emb(cache.layers[0].keys, future, *filter(None, [kind])) for kind in set(kinds)}

        with record() as self._recording:
            rows = self._counters[0, :, None]
            angles = {
                kind: [torch.embedding(table.flatten(0, 1), rows) for table in both] for kind, both in tables.items()
            }
            residual = decoder.embed_tokens(self._ids)
            normed = decoder.layers[0].input_layernorm(residual)
            next_norms = [*(layer.input_layernorm for layer in decoder.layers[1:]), decoder.norm]
            for layer, held, kind, norm in zip(decoder.layers, self._layers, kinds, next_norms, strict=True):
                options = {
                    "position_embeddings": angles[kind],
                    layer.cache_name: LayerCache(held.keys, held.values, *places[held.filled]),
                }
                normed, residual = add_and_norm(norm, *layer.branches(normed, residual, options))
            self._logits = apply_linear(head, normed)

    def holds_cache(self) -> bool:
        """False once somebody else has changed it."""
        return all(map(_HeldLayer.is_shown_by, self._layers, self._cache.layers))

    def step(self, ids: Tensor) -> Tensor:
        """The logits, which the next step overwrites."""
        self._ids.copy_(ids)
        self._recording.replay()
        self._counters.add_(1)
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
