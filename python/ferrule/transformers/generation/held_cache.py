"""Holds a `DynamicCache` where a recorded step reads and writes it. The same buffers can hold another one later."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ferrule.runtime.recording import NotRecordableError
from ferrule.runtime.torch_internals import copy_each
from ferrule.transformers.attention.interface import ATTENTION_FUNCTIONS
from ferrule.transformers.attention.step_cache import Clock, Slots
from ferrule.transformers.generation.cache_view import CacheView, ChunkView
from ferrule.transformers.generation.held_layers import (
    HeldKeys,
    HeldStates,
    grows,
    has_states,
    outline_of,
    tokens_kept,
    window_of,
)
from ferrule.transformers.generation.snapshot import copy_of, copy_of_cache, tensors_of
from ferrule.transformers.modules import delta_states
from ferrule.transformers.modules.deltanet import FusedDeltaNet
from ferrule.transformers.modules.latent_attention import LatentAttention
from ferrule.transformers.private import LINEAR_COUNT, attention_implementation

# Buffers up to this size outlive a call, and their capacity is rounded up so that they suit the next prompt too.
_KEPT_BYTES = 512 << 20
_CAPACITY_UNIT = 256


def _rounded(capacity: int) -> int:
    return capacity + -capacity % _CAPACITY_UNIT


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
        # Transformers' own attention computes with every slot, and its caches may hold more than is known here.
        is_plain = all(type(each).__module__ == DynamicCache.__module__ for each in (cache, *layers))
        self.can_be_kept = is_ours and is_plain

        sequences = len(ids)
        self.counters = ids.new_empty(1 + 3 * sequences * len(groups) + positions.numel(), dtype=torch.long)
        on_device, *rows, last = self.counters.split([1, *[sequences] * 3 * len(groups), positions.numel()])
        self.positions = last.view(positions.shape)
        places = [
            Slots(0, 0, _rounded(filled + steps) if self.can_be_kept else filled + steps, slots[:, None], lengths, flat)
            for filled, slots, lengths, flat in zip(groups, rows[::3], rows[1::3], rows[2::3], strict=True)
        ]
        self.clock = Clock(length, length + steps, on_device[0], places, is_ours)
        self._count_from(cache, length, steps, positions, [*groups])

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

        self.recurrent_layers = len(self._states)
        self.can_roll_back = self._states.keys() == set(fused)
        self._saved: list[Tensor] = []

        self._template = copy_of_cache(cache)
        for index in self._keys:
            self._template.layers[index].keys = self._template.layers[index].values = None
        by_layer = {index: held.place for index, held in self._keys.items()}
        self.view = CacheView(self._template, self._keys, self.clock, by_layer, self._counted)
        self.step_cache = self.view.step_cache

    def view_for(self, size: int) -> ChunkView:
        return ChunkView(self._template, self._keys, self.clock, self._counted, self.counters, self.positions, size)

    def _count_from(self, cache: Any, length: int, steps: int, positions: Tensor, fills: list[int]) -> None:
        self._cache, self._layers, self._length, self._steps_shown = cache, list(cache.layers), length, 0
        self.clock.on_host, self.clock.end, numbers = length, length + steps, [length]
        for place, filled in zip(self.clock.places, fills, strict=True):
            place.first, place.filled, sequences = length - filled, filled, len(place.rows)
            if filled + steps > place.capacity:
                place.capacity = _rounded(filled + steps)
            numbers += [filled] * sequences + [filled + 1] * sequences
            numbers += range(filled, filled + sequences * place.capacity, place.capacity)
        self.counters[: len(numbers)].copy_(torch.tensor(numbers, device="cpu"), non_blocking=True)
        self.positions.copy_(positions)

    def can_hold(self, cache: Any) -> bool:
        if type(cache) is not DynamicCache or [outline_of(layer) for layer in cache.layers] != self._outline:
            return False
        return all(len({tokens_kept(cache.layers[index]) for index in group}) == 1 for group in self._groups)

    def fills_of(self, cache: Any | None) -> list[int]:
        """The tokens that each place would take. None stands for a new cache."""
        return [0 if cache is None else tokens_kept(cache.layers[group[0]]) for group in self._groups]

    def can_hold_new(self, cache: Any) -> bool:
        """One that no token has entered."""
        kinds = [(type(layer), window_of(layer)) for layer in cache.layers]
        return kinds == [outline[:2] for outline in self._outline] and not cache.offloading

    def must_grow_for(self, cache: Any | None, steps: int) -> bool:
        fills = self.fills_of(cache)
        return any(filled + steps > place.capacity for filled, place in zip(fills, self.clock.places, strict=True))

    def hold(self, cache: Any, length: int, steps: int, positions: Tensor) -> None:
        """Takes another cache, of which `can_hold` is true. The buffers grow if they must."""
        self._count_from(cache, length, steps, positions, self.fills_of(cache))
        for index, held in (*self._keys.items(), *self._states.items()):
            held.take(cache.layers[index])  # type: ignore[attr-defined]

    def hold_new(self, cache: Any, steps: int, positions: Tensor) -> None:
        """Gives the cache layers that are empty, and otherwise like those of the first one."""
        cache.layers = [copy_of(layer) for layer in self._template.layers]
        self._count_from(cache, 0, steps, positions, self.fills_of(None))
        for held in self._keys.values():
            held.fit_capacity()
        for index, states in self._states.items():
            states.clear()
            states.take(cache.layers[index])

    @property
    def is_small(self) -> bool:
        return sum(each.nbytes for each in (*self.buffers, *self._state_tensors, *self._saved)) <= _KEPT_BYTES

    def shrink(self) -> None:
        """The contents are lost."""
        for place in self.clock.places:
            place.capacity = min(place.capacity, _CAPACITY_UNIT)
        for held in self._keys.values():
            held.fit_capacity()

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
        return [buffer for held in self._keys.values() for buffer in held.buffers]

    @property
    def _state_tensors(self) -> list[Tensor]:
        return [each for states in self._states.values() for each in states.tensors]

    @property
    def has_states(self) -> bool:
        """A step changes them as soon as it is launched."""
        return type(self._cache) is not DynamicCache or bool(self._states)

    def save_states(self) -> None:
        self._saved = self._saved or [torch.empty_like(each) for each in self._state_tensors]
        copy_each(self._saved, self._state_tensors)

    def restore_states(self) -> None:
        copy_each(self._state_tensors, self._saved)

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
            return step(copy_of_cache(self._cache))
        finally:
            for state, values in zip(states, saved, strict=True):
                state.copy_(values)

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
