"""Notices what a recorded `forward` does to Python objects, which a replay would not do again."""

import copy
import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor

_PLAIN = (bool, int, float, str)


def tensors_of(owner: Any) -> Iterator[Tensor]:
    """But for keys and values, which a step only appends to."""
    for name, value in vars(owner).items():
        values = value.values() if type(value) is dict else value if type(value) is list else [value]
        yield from (each for each in values if isinstance(each, Tensor) and name not in ("keys", "values"))


def copy_of(owner: Any) -> Any:
    """With dicts and lists of its own."""
    twin = copy.copy(owner)
    vars(twin).update({name: value.copy() for name, value in vars(owner).items() if type(value) in (dict, list)})
    return twin


def copy_of_cache(cache: Any) -> Any:
    twin = copy_of(cache)
    twin.layers = [copy_of(layer) for layer in cache.layers]
    return twin


class Snapshot:
    def __init__(self, containers: list[Any]) -> None:
        self._saved = [(each, each.copy()) for each in containers]
        self._live = [each.values() if isinstance(each, dict) else each for each in containers]
        self._sizes, self._values = list(map(len, self._live)), list(chain.from_iterable(self._live))

    @classmethod
    def of(cls, owners: list[Any]) -> "Snapshot":
        """Of their attributes, and of the dicts and lists among those."""
        namespaces = [vars(each) for each in owners]
        return cls(
            namespaces + [value for each in namespaces for value in each.values() if type(value) in (dict, list)]
        )

    def has_changed(self) -> bool:
        if self._sizes == list(map(len, self._live)) and all(map(operator.is_, chain(*self._live), self._values)):
            return False
        return any(not _has_same_values(container, saved) for container, saved in self._saved)

    def undo(self) -> Iterator[tuple[Any, Any, Any]]:
        """Puts everything back, and gives each change as its key, the old value and the new one."""
        changes = []
        for container, saved in self._saved if self.has_changed() else ():
            if _has_same_values(container, saved):
                continue
            now, before = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (container, saved))
            pairs = ((key, before.get(key), now.get(key)) for key in now | before)
            changes += [change for change in pairs if not _is_same(*change[1:])]
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(saved)
        return iter(changes)


def _has_same_values(one: Any, other: Any) -> bool:
    pair = (one.values(), other.values()) if isinstance(one, dict) else (one, other)
    return len(one) == len(other) and (all(map(operator.is_, *pair)) or all(map(_is_same, *pair)))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _PLAIN) and one == other)
