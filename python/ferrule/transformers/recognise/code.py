"""What a class's `forward` depends on, so that a later change to any of it is noticed."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

Binding = tuple[Mapping[str, Any], str, Any]
"""A namespace, a name, and the object that the name had there."""

# Their modules' results depend on their arguments and attributes alone.
_KNOWN_PACKAGES = ("ferrule", "kernels", "peft", "torch", "transformers", "transformers_modules")
_OPTIONAL_KERNELS = ("causal_conv1d", "fla", "mamba_ssm")


def all_hold(bindings: tuple[Binding, ...]) -> bool:
    for namespace, name, value in bindings:  # noqa: SIM110 - a generator would double the time of this hot check
        if namespace.get(name) is not value:
            return False
    return True


@dataclass(frozen=True)
class Code:
    """Of `forward`, and of the methods and the functions of its file that it calls."""

    bindings: tuple[Binding, ...]
    names: frozenset[str]
    """Of all attributes and globals that they mention."""
    strings: frozenset[str]
    """The constants in those that read the name of the attention's implementation."""
    unknown: tuple[str, ...]
    """Functions from outside the known packages, such as a user's patch."""


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _strings(constants: Any) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            yield from _strings(each)


def function_in(value: Any) -> Any:
    """The `kernels` package wraps a function in a module, whose `forward` has the function in its closure."""
    if not isinstance(value, nn.Module):
        return value
    forward = type(value).forward
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else forward


def _layers_of(value: Any) -> Iterator[FunctionType]:
    """A function, and those that it decorates."""
    value = getattr(value, "fget", None) if isinstance(value, property) else getattr(value, "__func__", value)
    value = function_in(value)
    while isinstance(value, FunctionType):
        yield value
        value = getattr(value, "__wrapped__", None)


class _Walk:
    def __init__(self, kind: type) -> None:
        self.classes = [each for each in kind.__mro__ if not issubclass(nn.Module, each)]
        self.files = {each.__module__ for each in self.classes}
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.unknown: list[str] = []
        self.seen: set[FunctionType] = set()

    def method(self, name: str) -> None:
        owners = [each for each in self.classes if any(_layers_of(vars(each).get(name)))]
        for each in dict.fromkeys([self.classes[0], *owners] if owners else ()):
            self.bindings[id(each), name] = vars(each), name, vars(each).get(name)
            self.visit(vars(each).get(name))

    def visit(self, value: Any) -> None:
        for function in _layers_of(value):
            if function in self.seen:
                return
            self.seen.add(function)
            # `functools.wraps` copies `__module__`, and leaves the globals.
            home = function.__globals__.get("__name__", "")
            if home.partition(".")[0] not in (*_KNOWN_PACKAGES, *_OPTIONAL_KERNELS):
                self.unknown.append(f"{home}.{function.__code__.co_name}")
            elif home not in self.files:
                continue
            self._read(function)

    def _read(self, function: FunctionType) -> None:
        for code in _nested(function.__code__):
            self.names.update(code.co_names)
            if "_attn_implementation" in code.co_names:
                self.strings.update(_strings(code.co_consts))
            for name in code.co_names:
                found = function.__globals__.get(name)
                if callable(found) and not inspect.isclass(found):
                    self.bindings[id(function.__globals__), name] = function.__globals__, name, found
                    self.visit(found)
                if name != "__init__":
                    self.method(name)


_known: WeakKeyDictionary[type, Code] = WeakKeyDictionary()


def code_of(kind: type) -> Code:
    code = _known.get(kind)
    if code is None or not all_hold(code.bindings):
        walk = _Walk(kind)
        walk.method("forward")
        bindings = tuple(walk.bindings.values())
        code = _known[kind] = Code(bindings, frozenset(walk.names), frozenset(walk.strings), tuple(walk.unknown))
    return code


def bindings_of(module: nn.Module, kind: type) -> tuple[Binding, ...]:
    """The code's, and those of the module's attributes, children and config that the code mentions."""
    code = code_of(kind)
    namespaces = [vars(module), module._modules, getattr(vars(module).get("config"), "__dict__", {})]
    found = [(each, name, each[name]) for each in namespaces for name in code.names if name in each]
    return (*code.bindings, *found, (vars(module), "training", module.training))
