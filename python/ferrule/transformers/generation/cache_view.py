"""What a recorded step sees of a held cache, and the counters that tell it where it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.recording import NotRecordableError
from ferrule.transformers.attention.step_cache import Clock, StepLayer, step_layer
from ferrule.transformers.generation.held_layers import HeldKeys
from ferrule.transformers.generation.snapshot import Snapshot, copy_of_cache
from ferrule.transformers.private import LINEAR_COUNT


class CacheView:
    def __init__(
        self, cache: Any, keys: dict[int, HeldKeys], clock: Clock, places: dict[int, Any], counted: list[int]
    ) -> None:
        """`places` has the clock's place for each layer of `keys`."""
        self.clock, self._counted = clock, counted
        self.step_cache = copy_of_cache(cache)
        for index, held in keys.items():
            alias = held.keys[:]
            vars(alias)["step_place"] = places[index], held.window
            twin = self.step_cache.layers[index]
            self.step_cache.layers[index] = step_layer(twin, alias, held.values, places[index], clock)

    @property
    def _step_layers(self) -> list[StepLayer]:
        return [layer for layer in self.step_cache.layers if isinstance(layer, StepLayer)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A state that the model replaces is copied into the old one, where the next replay reads it."""
        # As temporaries, the counts cost no launch unless the model reads them.
        for index in self._counted:
            setattr(self.step_cache.layers[index], LINEAR_COUNT, self.clock.on_device.clone())
        before = Snapshot.of([self.step_cache, *self.step_cache.layers])
        try:
            yield
        finally:
            writers, self.clock.writers = (
                self.clock.writers,
                [],
            )  # They refer to the clock, which must not refer to them.
        if sorted(map(id, writers)) != sorted(map(id, self._step_layers)):
            raise NotRecordableError("a step does not add exactly one token to each layer of the cache")
        for name, old, new in before.undo():
            are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
            if not (are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)):
                raise NotRecordableError(f"each step changes {name!r} in the cache")
            old.copy_(new)

    def forget_buffers(self) -> None:
        """After the recording, so that they are freed when the cache grows. Their shapes stay."""
        for layer in self._step_layers:
            layer.keys, layer.values = (each.new_empty(()).expand(each.shape) for each in (layer.keys, layer.values))


class ChunkView(CacheView):
    """For a step of `size` tokens. Its counters follow from those of a single token."""

    def __init__(
        self,
        cache: Any,
        keys: dict[int, HeldKeys],
        clock: Clock,
        counted: list[int],
        counters: Tensor,
        positions: Tensor,
        size: int,
    ) -> None:
        def spread(single: Tensor, offsets: range) -> list[tuple[int, int]]:
            first = single.storage_offset()
            return [(index, offset) for index in range(first, first + single.numel()) for offset in offsets]

        every = range(size)
        parts = [spread(clock.on_device, range(1))]
        for place in clock.places:
            parts += spread(place.slots, every), spread(place.lengths, every[-1:]), spread(place.rows, every)
        parts.append(spread(positions, every))
        self._sources, self._offsets = counters.new_tensor([pair for part in parts for pair in part]).T.contiguous()
        self._single, self.counters = counters, torch.empty_like(self._offsets)
        on_device, *rows, last = self.counters.split([len(part) for part in parts])
        self.positions = last.view(*positions.shape[:-1], size)
        places = {
            place: replace(place, slots=slots.view(-1, size), lengths=lengths, rows=flat)
            for place, slots, lengths, flat in zip(clock.places, rows[::3], rows[1::3], rows[2::3], strict=True)
        }
        own = Clock(clock.on_host, clock.end, on_device[0], [*places.values()], clock.has_ferrule_masks)
        super().__init__(cache, keys, own, {index: places[held.place] for index, held in keys.items()}, counted)

    def follow(self, ahead: int) -> None:
        torch.index_select(self._single, 0, self._sources, out=self.counters).add_(self._offsets)
        if ahead:
            self.counters.add_(ahead)
