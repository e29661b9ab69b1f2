"""Holds a `DynamicCache` in buffers with spare capacity. The cache itself shows views of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ferrule.runtime.recording import NotRecordableError
from ferrule.transformers.attention.interface import ATTENTION_FUNCTIONS
from ferrule.transformers.attention.step_cache import Clock, Slots, step_layer
from ferrule.transformers.generation.snapshot import Snapshot, copy_of, tensors_of
from ferrule.transformers.modules import delta_states
from ferrule.transformers.modules.deltanet import FusedDeltaNet
from ferrule.transformers.modules.latent_attention import LatentAttention
from ferrule.transformers.private import LINEAR_COUNT, attention_implementation


def grows(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.keys is not None and layer.keys.numel() > 0


def has_states(layer: Any) -> bool:
    return hasattr(layer, "recurrent_states")


def _window(layer: Any) -> int | None:
    return layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else None


def _tokens_kept(layer: Any) -> int:
    return min(layer.keys.shape[2], (_window(layer) or layer.keys.shape[2] + 1) - 1)


def _copy_of_cache(cache: Any) -> Any:
    twin = copy_of(cache)
    twin.layers = [copy_of(layer) for layer in cache.layers]
    return twin


class Counters:
    """Numbers that rise by 1 with each step. One addition advances them all."""

    def __init__(self, firsts: list[Tensor]) -> None:
        self.all = torch.cat([each.flatten() for each in firsts])
        parts = self.all.split([each.numel() for each in firsts])
        self.parts = [part.view(each.shape) for part, each in zip(parts, firsts, strict=True)]


class _HeldLayer:
    def __init__(self, original: Any, place: Slots, is_latent: bool) -> None:
        self.original, self.place = original, place
        old, filled = (original.keys, original.values), place.filled
        shapes = [(*each.shape[:2], place.capacity, each.shape[3]) for each in old]
        if is_latent:  # Its kernels read a token's latent and its rotated key as one row.
            rows = old[0].new_empty(*shapes[0][:3], shapes[0][3] + shapes[1][3])
            self.buffers = rows.split([shape[3] for shape in shapes], 3)
        else:
            self.buffers = tuple(each.new_empty(shape) for each, shape in zip(old, shapes, strict=True))
        for buffer, each in zip(self.buffers, old, strict=True):
            buffer[:, :, :filled] = each[:, :, -filled:]
        vars(self.buffers[0])["step_place"] = place, _window(original)
        self.show(0)  # Frees the old ones, so that only one layer is in memory twice.

    def show(self, steps: int) -> None:
        layer, filled = self.original, self.place.filled + steps
        count = filled
        if window := _window(layer):
            layer.cumulative_length = self.place.first + filled
            count = min(filled, window - 1 + layer.record_past)  # A caller who may undo a step wants one token more.
        self._shown = layer.keys, layer.values = tuple(each.narrow(2, filled - count, count) for each in self.buffers)

    def is_shown(self) -> bool:
        now, window = (self.original.keys, self.original.values), _window(self.original)
        if now[0] is self._shown[0] and now[1] is self._shown[1]:
            return True
        # Such a caller crops that token off again.
        return window is not None and all(
            each is not None and each.is_set_to(shown[:, :, 1 - window :])
            for each, shown in zip(now, self._shown, strict=True)
        )


class HeldCache:
    """`step_cache` is what the recorded step is given."""

    def __init__(self, modules: list[Any], cache: Any, length: int, steps: int, ids: Tensor, positions: Tensor) -> None:
        self._cache, self._layers, self._length, self._steps_shown = cache, list(cache.layers), length, 0
        served = {
            each.layer_idx: each for each in modules if isinstance(each, LatentAttention | FusedDeltaNet) and each.form
        }
        growing = {index: layer for index, layer in enumerate(cache.layers) if grows(layer)}
        amounts = sorted({_tokens_kept(layer) for layer in growing.values()})

        each_row = torch.arange(len(ids))
        firsts = [torch.tensor(length)]
        for filled in amounts:
            firsts += [each_row[:, None] * 0 + filled, each_row * 0 + filled + 1, each_row * (filled + steps) + filled]
        self.counters = Counters([each.to(ids.device, non_blocking=True) for each in firsts] + [positions])
        on_device, *parts, self.positions = self.counters.parts
        slots = {
            length - filled: Slots(length - filled, filled, filled + steps, *parts[3 * index : 3 * index + 3])
            for index, filled in enumerate(amounts)
        }
        is_ours = attention_implementation(modules[0].config.get_text_config()) in ATTENTION_FUNCTIONS
        self.clock = Clock(length, length + steps, on_device, slots, is_ours)

        self._held = {
            index: _HeldLayer(
                layer, slots[length - _tokens_kept(layer)], isinstance(served.get(index), LatentAttention)
            )
            for index, layer in growing.items()
        }
        self._counted = [index for index, each in served.items() if isinstance(each, FusedDeltaNet)]
        for index in self._counted:
            delta_states.prepare_for_replay(cache.layers[index])
        self._counted = [index for index in self._counted if hasattr(cache.layers[index], LINEAR_COUNT)]
        self._states = Snapshot(
            [each for layer in cache.layers if has_states(layer) for each in vars(layer).values() if type(each) is dict]
        )

        self.step_cache = _copy_of_cache(cache)
        for index, held in self._held.items():
            keys, values = held.buffers
            self.step_cache.layers[index] = step_layer(
                self.step_cache.layers[index], keys, values, held.place, self.clock
            )

    @property
    def buffers(self) -> list[Tensor]:
        return [buffer for held in self._held.values() for buffer in held.buffers]

    @property
    def has_states(self) -> bool:
        """A step changes them as soon as it is launched."""
        return type(self._cache) is not DynamicCache or any(map(has_states, self._layers))

    def begin_recording(self) -> None:
        # As temporaries, the counts cost no launch unless the model reads them.
        for index in self._counted:
            setattr(self.step_cache.layers[index], LINEAR_COUNT, self.clock.on_device.clone())
        self._before = Snapshot.of([self.step_cache, *self.step_cache.layers])

    def end_recording(self) -> None:
        """A state that the model has replaced is copied into the old one, where the next replay reads it."""
        written = [self.step_cache.layers[index] for index in self._held]
        if sorted(map(id, self.clock.writers)) != sorted(map(id, written)):
            raise NotRecordableError("a step does not add exactly one token to each layer of the cache")
        self.clock.writers.clear()  # They refer to the clock, and a cycle would keep the buffers.
        for name, old, new in self._before.undo():
            if not (
                isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype)
            ):
                raise NotRecordableError(f"each step changes {name!r} in the cache")
            old.copy_(new)

    def prepare_for_other_readers(self) -> None:
        """PyTorch's ops compute with the unused slots, and know no window but the mask's."""
        for held in self._held.values():
            if _window(held.original) not in {None, *self.clock.windows}:
                raise NotRecordableError("a layer's cache has a window that its mask lacks")
            for buffer in held.buffers:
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
        self.counters.all.add_(1)
        self.clock.on_host += 1

    def show(self) -> None:
        steps = self.clock.on_host - self._length
        for held in self._held.values():
            held.show(steps)
        for index in self._counted:
            getattr(self._layers[index], LINEAR_COUNT).add_(steps - self._steps_shown)
        self._steps_shown = steps

    def is_shown(self) -> bool:
        """False once somebody else has changed the cache."""
        if self._cache.layers != self._layers or self._states.has_changed():
            return False
        if any(has_states(layer) and layer.record_past for layer in self._layers):
            return False
        return all(held.is_shown() for held in self._held.values())
