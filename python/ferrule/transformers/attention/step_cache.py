"""What a model sees of its cache in a recorded step: buffers of a fixed capacity, and a length in a tensor."""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ferrule.runtime.backends import is_recording
from ferrule.runtime.torch_internals import without_subclasses

_ADDITIONS = (Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)
_COMPARISONS = {
    getattr(Tensor, spelling.format(name)): getattr(operator, name)
    for name in ("gt", "ge", "lt", "le", "eq", "ne")
    for spelling in ("{}", "__{}__")
}


@dataclass(eq=False)
class Slots:
    """Where the layers that hold as many tokens write and read. The tensors rise by one with each step."""

    first: int
    """The position of the token in slot 0. A sliding window has dropped those before it."""
    filled: int
    """Before the first step."""
    capacity: int
    slots: Tensor
    """`[sequences, tokens]`"""
    lengths: Tensor
    """`[sequences]`, with the new tokens."""
    rows: Tensor
    """`[sequences * tokens]`: the slots, counted through all sequences."""


@dataclass(eq=False)
class Clock:
    """The number of tokens before a step."""

    on_host: int
    end: int
    """What it is after the last step."""
    on_device: Tensor
    places: list[Slots]
    has_ferrule_masks: bool
    windows: set[int | None] = field(default_factory=set)
    """Of the masks that the model has asked for."""

    writers: list[Any] = field(default_factory=list)
    is_compared: bool = False
    """The model has branched on the length, so the recording suits no other."""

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
        return next(place for place in self.clock.places if place.first == first).lengths

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lengths, numbers = (
            [each for each in args if isinstance(each, cls)],
            [each for each in args if type(each) is int],
        )
        if len(args) == 2 and not kwargs and lengths and numbers:
            clock, offset = lengths[0].clock, lengths[0].offset
            if func in _ADDITIONS:
                return cls.of(clock, offset + numbers[0])
            first, last = clock.on_host + offset, clock.end - 1 + offset
            if func in _COMPARISONS and lengths[0] is args[0] and not first <= numbers[0] <= last:
                clock.is_compared = True
                return _COMPARISONS[func](first, numbers[0])  # It is the same in all steps.
        with without_subclasses():
            return func(*args, **(kwargs or {}))


class LengthRanges(TorchFunctionMode):
    """Serves `torch.arange(length, length + n)`, which takes numbers and so asks no tensor's class."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.arange and len(args) == 2 and all(isinstance(each, StepLength) for each in args):
            steps = torch.arange(args[0].offset, args[1].offset, **(kwargs or {}))
            return steps + args[0].clock.on_device.to(steps.device, steps.dtype)
        return func(*args, **(kwargs or {}))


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

    def claim(self) -> Slots:
        """Whoever writes the step's tokens calls this."""
        self.clock.writers.append(self)
        return self.place

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        slot = self.claim().slots[0]
        for buffer, new in ((self.keys, keys), (self.values, values)):
            buffer.index_copy_(2, slot, new.to(buffer.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.clock.length()

    @property
    def cumulative_length(self) -> Any:
        return self.clock.length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.place.capacity, self.place.first


@functools.cache
def _step_class(kind: type) -> Any:
    return type(kind.__name__, (StepLayer, kind), {})


def step_layer(original: Any, keys: Tensor, values: Tensor, place: Slots, clock: Clock) -> StepLayer:
    layer: StepLayer = object.__new__(_step_class(type(original)))  # type: ignore[arg-type]
    vars(layer).update(vars(original), keys=keys, values=values, place=place, clock=clock)
    return layer
