"""What can be told of a module without running it."""

import functools
from collections.abc import Hashable
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.transformers.recognise.code import code_of
from ferrule.transformers.recognise.probe import widths_of

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    "_form",
    "_bindings",
    "_is_hf_initialized",
    "_kernel_funcs",
}
_SIMPLE = (bool, int, float, str, NoneType, torch.dtype, FunctionType, BuiltinFunctionType)


class _OpaqueError(Exception):
    """A value cannot be compared with another module's."""


def settings_of(module: nn.Module, kind: type) -> dict[str, Any]:
    """The module's plain attributes, and those of its config that the code mentions."""
    own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    config, names = own.pop("config", None), code_of(kind).names
    if config is None or "config" not in names:
        return own
    return own | {f"config.{name}": getattr(config, name) for name in names if name in vars(config)}


def numbers_of(module: nn.Module, kind: type) -> list[Any]:
    """The settings that could be an op's options."""
    typed = dict.fromkeys(
        (type(each), each) for each in settings_of(module, kind).values() if type(each) in (int, float)
    )
    return [number for _, number in typed]


def is_patched(kind: type) -> bool:
    """Somebody else's function is part of the class's code. It may do more than compute, so it must run."""
    homes = {each.__module__ for each in kind.__mro__}
    return any(name.rpartition(".")[0] not in homes for name in code_of(kind).unknown)


def is_stateless(module: nn.Module) -> bool:
    """It has no children, and nothing in which a probe's run could leave a trace."""
    own = (value for name, value in vars(module).items() if name not in _BOOKKEEPING)
    return not module._modules and not any(isinstance(each, list | dict | set | Tensor) for each in own)


def _frozen(value: Any, owner: nn.Module) -> Any:
    if isinstance(value, _SIMPLE):
        return type(value), value
    if isinstance(value, tuple | list):
        return tuple(_frozen(each, owner) for each in value)
    if isinstance(value, dict):
        return tuple((name, _frozen(each, owner)) for name, each in value.items())
    if isinstance(value, functools.partial):
        return _frozen((value.func, value.args, value.keywords), owner)
    if isinstance(value, MethodType) and value.__self__ is owner:
        return value.__func__
    raise _OpaqueError


def _shapes(module: nn.Module) -> Hashable:
    tensors = (*module._parameters.items(), *module._buffers.items())
    return tuple((name, None if each is None else each.shape) for name, each in tensors)


def outline_of(module: nn.Module, kind: type, *ignored: str) -> Hashable | None:
    """Equal for two modules of a class if their twins are, so that one probe serves all layers. None if unsure."""
    settings, code = settings_of(module, kind), code_of(kind)
    if code.unknown:
        return None
    for name in ignored if "layer_idx" in code.names else (*ignored, "layer_idx"):
        settings.pop(name, None)
    children: Any = tuple(
        (name, each if each is None else (type(each), widths_of(each), _shapes(each)))
        for name, each in module._modules.items()
    )
    try:
        return _frozen(settings, module), _shapes(module), children
    except _OpaqueError:
        return None
