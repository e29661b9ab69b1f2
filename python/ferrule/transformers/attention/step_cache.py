"""What a model sees of its cache in a recorded step: buffers of a fixed capacity, and a length in a tensor."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ferrule.runtime.backends import is_recording


@dataclass(eq=False)
class Slots:
    """Where the layers that hold as many tokens write and read. The tensors rise by one with each step."""

    first: int
    """The position of the token in slot 0. A sliding window has dropped those before it."""
    filled: int
    """Before the first step."""
    capacity: int
    slots: Tensor
    """`[sequences, 1]`"""
    lengths: Tensor
    """`[sequences]`, with the new token."""
    rows: Tensor
    """`[sequences]`: the slots, counted through all sequences."""


@dataclass(eq=False)
class Clock:
    """The number of tokens before a step."""

    on_host: int
    on_device: Tensor
    slots: dict[int, Slots]
    """By their first position."""
    has_ferrule_masks: bool
    windows: set[int | None] = field(default_factory=set)
    """Of the masks that the model has asked for."""

    def length(self) -> Any:
        return StepLength.of(self, 0) if is_recording() else self.on_host


class StepLength(Tensor):
    """Takes the place of the cache's length, an int that differs in each replay."""

    clock: Clock
    offset: int

    @classmethod
    def of(cls, clock: Clock, offset: int) -> "StepLength":
        length = (clock.on_device + offset if offset else clock.on_device).as_subclass(cls)
        length.clock, length.offset = clock, offset
        return length

    def lengths_for_mask(self, first: int, window: int | None) -> Tensor:
        self.clock.windows.add(window)
        return self.clock.slots[first].lengths

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, lengths = kwargs or {}, [each for each in args if isinstance(each, cls)]
        numbers = [each for each in args if type(each) is int]
        if len(args) == 2 and not kwargs and lengths and numbers:
            if func in (Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__):
                return cls.of(lengths[0].clock, lengths[0].offset + numbers[0])
            # The length only grows, so such a comparison has one result in all steps.
            is_larger = lengths[0] is args[0] and lengths[0].clock.on_host + lengths[0].offset > numbers[0]
            if is_larger and func in _COMPARISONS:
                return _COMPARISONS[func]
        if func is torch.arange and len(lengths) == 2 and args[2:] in ((), (1,)):
            steps = torch.arange(lengths[0].offset, lengths[1].offset, **kwargs)
            return steps + lengths[0].clock.on_device.to(steps.device, steps.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


_COMPARISONS = {
    getattr(Tensor, spelling.format(name)): name in ("gt", "ge", "ne")
    for name in ("gt", "ge", "ne", "lt", "le", "eq")
    for spelling in ("{}", "__{}__")
}


class StepLayer:
    """Comes before the class of a cache layer that grows."""

    keys: Tensor
    values: Tensor
    """Both are `[sequences, heads, capacity, size]`."""
    place: Slots
    clock: Clock

    @property
    def is_compileable(self) -> bool:
        """With this, Transformers' own mask functions never leave the mask out."""
        return is_recording() and not self.clock.has_ferrule_masks

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        for buffer, new in ((self.keys, keys), (self.values, values)):
            buffer.index_copy_(2, self.place.slots[0], new.to(buffer.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.clock.length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.place.capacity, self.place.first


@functools.cache
def _step_class(kind: type) -> Any:
    return type(kind.__name__, (StepLayer, kind), {})


def step_layer(original: Any, keys: Tensor, values: Tensor, place: Slots, clock: Clock) -> StepLayer:
    layer: StepLayer = object.__new__(_step_class(type(original)))
    vars(layer).update(vars(original), keys=keys, values=values, place=place, clock=clock)
    return layer
