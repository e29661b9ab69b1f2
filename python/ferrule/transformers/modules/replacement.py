"""Puts a module's work into Ferrule's ops by giving it a subclass, so it keeps its name, type and attributes."""

import functools
import logging
from collections.abc import Collection, Hashable
from typing import Any, ClassVar, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from transformers import activations

from ferrule.runtime.backends import has_kernels, is_batch_invariant
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.runtime.torch_internals import constant_when_compiling
from ferrule.transformers.recognise.code import Binding, Code, all_hold, bindings_of, code_of
from ferrule.transformers.recognise.probe import Probe, on_clean_thread

Form = TypeVar("Form")

_log = logging.getLogger("ferrule")
_NEVER: tuple[Binding, ...] = (({}, "", True),)
_replacements: "WeakSet[Replacement[Any]]" = WeakSet()
_forms: WeakKeyDictionary[type, tuple[Code, dict[Hashable, Any]]] = WeakKeyDictionary()


class Replacement(nn.Module, Generic[Form]):
    """Comes before the module's original class. Stored pickles name its subclasses.

    A form says which variant of an op the module computes. It is found again whenever the original code, or an
    attribute that this reads, has changed. With no form, the original code runs.
    """

    original_class: ClassVar[Any]
    _form: Any = None
    _bindings: tuple[Binding, ...] = _NEVER

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        """A quick look at the structure."""
        raise NotImplementedError

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> Form | None:
        """Must not change the module. Any exception means None."""
        raise NotImplementedError

    @staticmethod
    def outline(module: nn.Module, kind: type) -> Hashable | None:
        """Modules of one class with equal outlines share a probe and its form. With None, each is probed."""
        return None

    @property
    def form(self) -> Form | None:
        if torch.compiler.is_compiling():
            _refresh_all()
        elif not all_hold(self._bindings):
            self._refresh()
        return self._form

    def original_forward(self, *arguments: Any, **named: Any) -> Any:
        return self.original_class.forward(self, *arguments, **named)

    def _refresh(self) -> None:
        had_form = self._form is not None
        self._adopt(on_clean_thread(functools.partial(_form_of, type(self), self, self.original_class)))
        if had_form and self._form is None:
            _tell_once(self.original_class.__name__)

    def _adopt(self, form: Form | None) -> None:
        vars(self).update(_form=form, _bindings=bindings_of(self, self.original_class))
        _replacements.add(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name not in ("_form", "_bindings")}
        return new_replaced, type(self).__bases__, state


@functools.cache
def _tell_once(name: str) -> None:
    _log.warning("%s no longer computes what Ferrule's op does, so its own code runs", name)


@constant_when_compiling
def _refresh_all() -> None:
    """The compiler calls this as it traces, and cannot pass it a module."""
    for module in list(_replacements):
        if not all_hold(module._bindings):
            module._refresh()


def form_of(replacement: Any, module: nn.Module) -> Any:
    """Of a module that has not been replaced."""
    return _form_of(replacement, module, original_class_of(module), on_clean_thread)


def _form_of(replacement: Any, module: nn.Module, original_class: Any, run: Any = lambda work: work()) -> Any:
    try:
        if not replacement.fits(module):
            return None
        outline = replacement.outline(module, original_class)
    except Exception:  # An unknown module's attributes may be anything.
        return None
    work = functools.partial(_probed, replacement, module, original_class)
    if outline is None:
        return run(work)
    code = code_of(original_class)
    if original_class not in _forms or _forms[original_class][0] is not code:
        _forms[original_class] = code, {}
    forms = _forms[original_class][1]
    if (replacement, outline) not in forms:
        forms[replacement, outline] = run(work)
    return forms[replacement, outline]


def _probed(replacement: Any, module: nn.Module, original_class: Any) -> Any:
    try:
        return replacement.find_form(module, original_class, Probe())
    except Exception as error:  # Unknown code may fail in any way on a probe's input.
        _log.debug("%s is no %s: %r", original_class.__name__, replacement.__name__, error)
        return None


@functools.cache
def replaced_class(replacement: Any, original_class: Any) -> Any:
    attributes = {"original_class": original_class, "__module__": __name__}
    return type(original_class.__name__, (replacement, original_class), attributes)


def new_replaced(replacement: Any, original_class: Any) -> Any:
    """Stored pickles name this function."""
    module = object.__new__(replaced_class(replacement, original_class))
    _replacements.add(module)
    return module


def original_class_of(module: nn.Module) -> Any:
    return module.original_class if isinstance(module, Replacement) else type(module)


def replace_modules(model: nn.Module, replacements: tuple[Any, ...], skipped: Collection[nn.Module] = ()) -> None:
    """Each module gets the first replacement that its probe confirms. Children come before their parents."""

    # Transformers' ready-made activations, such as its `gelu`, serve every model in the process.
    shared = {each for each in vars(activations).values() if isinstance(each, nn.Module)} | set(skipped)

    def examine() -> None:
        for module in reversed(list(model.modules())):
            # A `forward` on the instance is somebody's patch, such as for offloading, and stays in charge.
            if isinstance(module, Replacement) or "forward" in vars(module) or module in shared:
                continue
            for replacement in replacements:
                if (form := _form_of(replacement, module, type(module))) is not None:
                    module.__class__ = replaced_class(replacement, type(module))  # type: ignore[arg-type]
                    module._adopt(form)  # type: ignore[operator]
                    break

    on_clean_thread(examine)


def is_watched(module: nn.Module) -> bool:
    """Somebody's hook or patch expects to see the module called."""
    hooks = nn.modules.module
    watchers = module._forward_hooks or module._forward_pre_hooks
    return (
        bool(watchers or hooks._global_forward_hooks or hooks._global_forward_pre_hooks) or "forward" in module.__dict__
    )


def suits_kernels(x: Tensor) -> bool:
    """Where this is false, the original code is better than the ops' fallback."""
    device = x.device.type
    return x.dtype in FLOAT_TYPES and has_kernels(device) and not torch.is_autocast_enabled(device)


_CPU_MULTIPLIES_BF16 = torch.cpu._is_avx512_bf16_supported()


def vendor_wins_prefill(x: Tensor) -> bool:
    """PyTorch has matrix units for many tokens of this kind, and Ferrule's float kernels use none.

    Its choice of kernel depends on the batch.
    """
    if is_batch_invariant():
        return False
    return x.device.type != "cpu" or (_CPU_MULTIPLIES_BF16 and x.dtype == torch.bfloat16)
