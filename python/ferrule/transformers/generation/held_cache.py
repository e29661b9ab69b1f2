"""Holds a `DynamicCache` where a recorded step reads and writes it. The same buffers can hold another one later."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ferrule.runtime.recording import NotRecordableError
from ferrule.transformers.attention.interface import ATTENTION_FUNCTIONS
from ferrule.transformers.attention.step_cache import Clock, Slots, step_layer
from ferrule.transformers.generation.held_layers import (
    HeldKeys,
    HeldStates,
    bytes_per_token,
    grows,
    has_states,
    outline_of,
    tokens_kept,
)
from ferrule.transformers.generation.snapshot import Snapshot, copy_of, tensors_of
from ferrule.transformers.modules import delta_states
from ferrule.transformers.modules.deltanet import FusedDeltaNet
from ferrule.transformers.modules.latent_attention import LatentAttention
from ferrule.transformers.private import LINEAR_COUNT, attention_implementation

# Buffers up to this size outlive a call, and their capacity is rounded up so that they suit the next prompt too.
_KEPT_BYTES = 512 << 20
_CAPACITY_UNIT = 256


def _copy_of_cache(cache: Any) -> Any:
    twin = copy_of(cache)
    twin.layers = [copy_of(layer) for layer in cache.layers]
    return twin


def _groups(cache: Any) -> dict[int, list[int]]:
    """For each number of tokens, the layers that hold so many."""
    groups: dict[int, list[int]] = {}
    for index, layer in enumerate(cache.layers):
        if grows(layer):
            groups.setdefault(tokens_kept(layer), []).append(index)
    return groups


class HeldCache:
    """`step_cache` is what the recorded step is given. `counters` has all numbers that rise by 1 with each step."""

    def __init__(self, modules: list[Any], cache: Any, length: int, steps: int, ids: Tensor, positions: Tensor) -> None:
        served: dict[Any, Any] = {
            each.layer_idx: each for each in modules if isinstance(each, LatentAttention | FusedDeltaNet) and each.form
        }
        groups, layers = _groups(cache), cache.layers
        self._outline, self._groups = [outline_of(layer) for layer in layers], list(groups.values())
        is_ours = attention_implementation(modules[0].config.get_text_config()) in ATTENTION_FUNCTIONS
        capacities = {filled: filled + steps + -(filled + steps) % _CAPACITY_UNIT for filled in groups}
        size = sum(capacities[filled] * bytes_per_token(layers[index]) for filled in groups for index in groups[filled])
        size += sum(each.nbytes for layer in layers for each in tensors_of(layer))
        # Transformers' own attention computes with every slot, and its caches may hold more than is known here.
        is_plain = all(type(each).__module__ == DynamicCache.__module__ for each in (cache, *layers))
        self.can_be_kept = is_ours and is_plain and size <= _KEPT_BYTES

        sequences = len(ids)
        self.counters = ids.new_empty(1 + 3 * sequences * len(groups) + positions.numel(), dtype=torch.long)
        on_device, *rows, last = self.counters.split([1, *[sequences] * 3 * len(groups), positions.numel()])
        self.positions = last.view(positions.shape)
        places = [
            Slots(0, 0, capacities[filled] if self.can_be_kept else filled + steps, slots[:, None], lengths, flat)
            for filled, slots, lengths, flat in zip(groups, rows[::3], rows[1::3], rows[2::3], strict=True)
        ]
        self.clock = Clock(length, length + steps, on_device[0], places, is_ours)
        self._count_from(cache, length, steps, positions)

        self._keys: dict[int, HeldKeys] = {}
        for place, group in zip(places, self._groups, strict=True):
            for index in group:
                self._keys[index] = HeldKeys(layers[index], place, isinstance(served.get(index), LatentAttention))
                self._keys[index].take(layers[index])
        fused: list[int] = [
            index for index, each in served.items() if isinstance(each, FusedDeltaNet) and each.can_fuse()
        ]
        for index in fused:
            delta_states.prepare_for_replay(layers[index])
        self._counted = [index for index in fused if hasattr(layers[index], LINEAR_COUNT)]
        self._states = {
            index: HeldStates(layer, LINEAR_COUNT) for index, layer in enumerate(layers) if has_states(layer)
        }
        for index, states in self._states.items():
            states.take(layers[index])

        self.step_cache = _copy_of_cache(cache)
        for index, held in self._keys.items():
            twin = self.step_cache.layers[index]
            self.step_cache.layers[index] = step_layer(twin, held.keys, held.values, held.place, self.clock)

    def _count_from(self, cache: Any, length: int, steps: int, positions: Tensor) -> None:
        self._cache, self._layers, self._length, self._steps_shown = cache, list(cache.layers), length, 0
        self.clock.on_host, self.clock.end, numbers = length, length + steps, [length]
        for place, filled in zip(self.clock.places, _groups(cache), strict=True):
            place.first, place.filled, sequences = length - filled, filled, len(place.rows)
            numbers += [filled] * sequences + [filled + 1] * sequences
            numbers += range(filled, filled + sequences * place.capacity, place.capacity)
        self.counters[: len(numbers)].copy_(torch.tensor(numbers, device="cpu"), non_blocking=True)
        self.positions.copy_(positions)

    def has_room_for(self, sequences: int, tokens: int) -> bool:
        """A guess, from a prompt alone."""
        return all(
            len(held.keys) == sequences and min(tokens, held.window or tokens) < held.place.capacity
            for held in self._keys.values()
        )

    def can_hold(self, cache: Any, steps: int) -> bool:
        groups = _groups(cache)
        if type(cache) is not DynamicCache or list(groups.values()) != self._groups:
            return False
        has_room = all(
            filled + steps <= place.capacity for filled, place in zip(groups, self.clock.places, strict=True)
        )
        return has_room and [outline_of(layer) for layer in cache.layers] == self._outline

    def hold(self, cache: Any, length: int, steps: int, positions: Tensor) -> None:
        """Takes another cache, of which `can_hold` is true."""
        self._count_from(cache, length, steps, positions)
        for index, held in (*self._keys.items(), *self._states.items()):
            held.take(cache.layers[index])  # type: ignore[attr-defined]

    def let_go(self, is_wanted: bool) -> None:
        """Before the buffers are kept for another cache. One that `is_wanted` gets tensors of its own."""
        if is_wanted:
            for index in self._keys:
                layer = self._layers[index]
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
            for index, states in self._states.items():
                states.give_copies(self._layers[index])
        self._cache, self._layers = None, []

    @property
    def buffers(self) -> list[Tensor]:
        return [buffer for held in self._keys.values() for buffer in (held.keys, held.values)]

    @property
    def has_states(self) -> bool:
        """A step changes them as soon as it is launched."""
        return type(self._cache) is not DynamicCache or bool(self._states)

    def begin_recording(self) -> None:
        # As temporaries, the counts cost no launch unless the model reads them.
        for index in self._counted:
            setattr(self.step_cache.layers[index], LINEAR_COUNT, self.clock.on_device.clone())
        self._before = Snapshot.of([self.step_cache, *self.step_cache.layers])

    def end_recording(self) -> None:
        """A state that the model has replaced is copied into the old one, where the next replay reads it."""
        writers, self.clock.writers = self.clock.writers, []  # They refer to the clock, which must not refer to them.
        if sorted(map(id, writers)) != sorted(id(self.step_cache.layers[index]) for index in self._keys):
            raise NotRecordableError("a step does not add exactly one token to each layer of the cache")
        for name, old, new in self._before.undo():
            are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
            if not (are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)):
                raise NotRecordableError(f"each step changes {name!r} in the cache")
            old.copy_(new)

    def prepare_for_other_readers(self) -> None:
        """PyTorch's ops compute with the unused slots, and know no window but the mask's."""
        for held in self._keys.values():
            if held.window not in {None, *self.clock.windows}:
                raise NotRecordableError("a layer's cache has a window that its mask lacks")
            for buffer in (held.keys, held.values):
                buffer[:, :, held.place.filled :] = 0

    def without_trace(self, step: Callable[[Any], Any]) -> Any:
        """Gives the step a copy of the cache, and undoes what it does to the states."""
        states = [each for owner in (self._cache, *self._layers) for each in tensors_of(owner)]
        saved = [each.clone() for each in states]
        try:
            return step(_copy_of_cache(self._cache))
        finally:
            for state, values in zip(states, saved, strict=True):
                state.copy_(values)

    def advance(self) -> None:
        self.counters.add_(1)
        self.clock.on_host += 1

    def show(self) -> None:
        steps = self.clock.on_host - self._length
        for index, held in self._keys.items():
            held.show(self._layers[index], steps)
        for index in self._counted:
            getattr(self._layers[index], LINEAR_COUNT).add_(steps - self._steps_shown)
        self._steps_shown = steps

    def is_shown(self) -> bool:
        """False once somebody else has changed the cache."""
        held: Any = (*self._keys.items(), *self._states.items())
        return self._cache.layers == self._layers and all(each.is_shown(self._layers[index]) for index, each in held)
