"""Checks that the installed vLLM has what a part builds on. A part that fails a check is left out."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


class MissingHookError(Exception):
    pass


def _name_of(owner: Any) -> str:
    return getattr(owner, "__qualname__", owner.__name__)


def hook(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise MissingHookError(f"{_name_of(owner)} has no {name}")
    return getattr(owner, name)


def check_signature(theirs: Any, ours: Any) -> None:
    """An argument that vLLM has added could change the result, so ours must know each of them."""
    known = inspect.signature(ours).parameters
    if any(each.kind is each.VAR_POSITIONAL for each in known.values()):
        return
    given = list(inspect.signature(theirs).parameters)
    if given != list(known)[: len(given)]:
        raise MissingHookError(f"{_name_of(theirs)} takes {', '.join(given)}")


def check_overrides(ours: type, *names: str) -> None:
    """vLLM's class is the last base of `ours`."""
    for name in names:
        check_signature(hook(ours.__bases__[-1], name), getattr(ours, name))
    if unwritten := getattr(ours, "__abstractmethods__", None):
        raise MissingHookError(f"{_name_of(ours.__bases__[-1])} needs {', '.join(sorted(unwritten))}")


def check_uses(function: Any, *names: str) -> None:
    """For attributes and globals that a part sets. If vLLM had renamed one, setting it would do nothing."""
    for name in names:
        if name not in inspect.unwrap(function).__code__.co_names:
            raise MissingHookError(f"{_name_of(function)} does not use {name}")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends the calls of a function or a method to `wrapper`, with the original before the other arguments."""
    original = hook(owner, name)

    @wraps(original)
    def replacement(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    takes_no_instance = isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod)
    setattr(owner, name, staticmethod(replacement) if takes_no_instance else replacement)


def replace(ours: Any, *overridden: str) -> None:
    """vLLM will build `ours` in place of its last base, which is a `CustomOp` or a `PluggableLayer`."""
    check_overrides(ours, *overridden)
    original = ours.__bases__[-1]
    hook(original, "register_oot")(ours)
    ours.name = original.name  # Users' settings name the op by this, and registering has changed it.
