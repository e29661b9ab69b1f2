"""One layer of a `DynamicCache`, held where a recorded step reads and writes it."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ferrule.transformers.attention.step_cache import Slots
from ferrule.transformers.generation.snapshot import Snapshot

_STATES = ("conv_states", "recurrent_states")


def grows(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.keys is not None and layer.keys.numel() > 0


def has_states(layer: Any) -> bool:
    return hasattr(layer, _STATES[1])


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else None


def tokens_kept(layer: Any) -> int:
    window = window_of(layer)
    return layer.keys.shape[2] if window is None else min(layer.keys.shape[2], window - 1)


def outline_of(layer: Any) -> tuple[Any, ...]:
    """Equal for two layers if the same buffers can hold either."""
    heads = (
        [(*each.shape[:2], each.shape[3], each.dtype) for each in (layer.keys, layer.values)] if grows(layer) else None
    )
    if not has_states(layer):
        return type(layer), window_of(layer), heads
    states = [
        each if each is None else (each.shape, each.dtype) for name in _STATES for each in vars(layer)[name].values()
    ]
    return type(layer), window_of(layer), heads, states, dict(layer.has_previous_state)


class HeldKeys:
    """Buffers with spare capacity, of which the layer shows views."""

    def __init__(self, layer: Any, place: Slots, is_latent: bool) -> None:
        self.place, self.window, self._is_latent = place, window_of(layer), is_latent
        self._allocate(layer.keys, layer.values)

    def _allocate(self, keys: Tensor, values: Tensor) -> None:
        shapes = [(*each.shape[:2], self.place.capacity, each.shape[3]) for each in (keys, values)]
        if self._is_latent:  # Its kernels read a token's latent and its rotated key as one row.
            self.buffers = [keys.new_empty(*shapes[0][:3], shapes[0][3] + shapes[1][3])]
            self.keys, self.values = self.buffers[0].split([shape[3] for shape in shapes], 3)
        else:
            self.keys, self.values = self.buffers = [keys.new_empty(shapes[0]), values.new_empty(shapes[1])]
        self._shown: tuple[Any, Any] = None, None

    def fit_capacity(self) -> None:
        """The contents are lost if the place's capacity has changed."""
        if self.keys.shape[2] != self.place.capacity:
            self._allocate(self.keys, self.values)

    def take(self, layer: Any) -> None:
        """Frees the layer's own tensors, so that only one layer is in memory twice."""
        self.fit_capacity()
        filled = self.place.filled
        for buffer, old in ((self.keys, layer.keys), (self.values, layer.values)):
            new, old = buffer.narrow(2, 0, filled), old if old.shape[2] == filled else old[:, :, -filled:]
            if old.untyped_storage() is not buffer.untyped_storage():
                new.copy_(old)
            elif not new.is_set_to(old):  # A window moves back to the start of its buffer.
                new.copy_(old.clone())
        self.show(layer, 0)

    def show(self, layer: Any, steps: int) -> None:
        count = filled = self.place.filled + steps
        if self.window is not None:
            layer.cumulative_length = self.place.first + filled
            count = min(filled, self.window - 1 + layer.record_past)  # A caller who may undo a step wants one more.
        layer.keys, layer.values = (each.narrow(2, filled - count, count) for each in (self.keys, self.values))
        self._shown = layer.keys, layer.values

    def is_shown(self, layer: Any) -> bool:
        if layer.keys is self._shown[0] and layer.values is self._shown[1]:
            return True
        # Such a caller crops that token off again.
        return self.window is not None and all(
            now is not None and now.is_set_to(shown[:, :, 1 - self.window :])
            for now, shown in zip((layer.keys, layer.values), self._shown, strict=True)
        )


class HeldStates:
    """A recurrent layer's states, which a step changes in place."""

    def __init__(self, layer: Any, count_name: str) -> None:
        self._tensors = {
            (name, key): each for name in _STATES for key, each in vars(layer)[name].items() if each is not None
        }
        self._count_name = count_name
        self._count: Tensor | None = getattr(layer, count_name, None)

    def take(self, layer: Any) -> None:
        for (name, key), held in self._tensors.items():
            if vars(layer)[name][key] is not held:
                vars(layer)[name][key] = held.copy_(vars(layer)[name][key])
        if self._count is not None and getattr(layer, self._count_name) is not self._count:
            setattr(layer, self._count_name, self._count.copy_(getattr(layer, self._count_name)))
        self._shown = Snapshot([each for each in vars(layer).values() if type(each) is dict])

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._tensors.values()]

    def clear(self) -> None:
        for each in (*self.tensors, *([] if self._count is None else [self._count])):
            each.zero_()

    def give_copies(self, layer: Any) -> None:
        for (name, key), held in self._tensors.items():
            vars(layer)[name][key] = held.clone()
        if self._count is not None:
            setattr(layer, self._count_name, self._count.clone())

    def is_shown(self, layer: Any) -> bool:
        return not (layer.record_past or self._shown.has_changed())
