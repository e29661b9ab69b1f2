"""Overrides a method on one model, which so keeps its class."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any


class Override:
    """A bound method that makes no lasting cycle, which would keep a deleted model's memory until a collection.

    Stored pickles name this class and the functions that it binds.
    """

    def __init__(self, model: Any, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._kind, self._attributes = name, function, type(model), vars(model)
        self._model = weakref.ref(model, functools.partial(self._attributes.pop, name))

    @property
    def __self__(self) -> Any:
        model = self._model()
        if model is None:  # As in `load(...)[0].generate(...)`, only the method is left.
            model = object.__new__(self._kind)
            vars(model).update(self._attributes)
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(self._kind, self._name).__get__(self.__self__))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._function(self.__self__, *arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self.__self__, self._name, self._function)


def override(model: Any, name: str, function: Callable[..., Any]) -> None:
    """Somebody else's override stays in charge."""
    if hasattr(type(model), name) and name not in vars(model):
        vars(model)[name] = Override(model, name, function)
