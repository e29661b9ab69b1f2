"""Opens pickles of release 0.1.0: `torch.load(path, pickle_module=ferrule.migrate, weights_only=False)`.

Each module is put back into its original class, and the model is then accelerated anew. Pickles of later releases open
unchanged. As with `pickle`, open only files that you trust.
"""

import pickle
import sys
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import nn

_OLD = "ferrule.transformers."
_OLD_OVERRIDES = ("_valid_auto_compile_criteria", "get_compiled_call", "save_pretrained")
_OLD_MIXINS = ("attention", "deltanet", "experts", "latent_attention", "mlp")


class _RMSNorm(nn.Module):
    """These three had taken the place of an original module, whose class the pickle does not name."""


class _RMSNormGated(nn.Module):
    pass


class _Experts(nn.Module):
    pass


_RENAMED: dict[str, Any] = {
    "norms.RMSNorm": _RMSNorm,
    "norms.GatedRMSNorm": _RMSNormGated,
    "experts.Experts": _Experts,
    "layers.new_layer": lambda original, _: object.__new__(original),
    "extension.new_extended": lambda _, original: object.__new__(original),
    "generation.ReplayHooks": lambda _: SimpleNamespace(has_faster_call=None, faster_call=None),
    "replace._refuse_to_save": None,
}
_MOVED = {"matrices": "modules.quantized", "experts.ExpertMatrices": "modules.experts"}


def _original_class(parent: nn.Module, placeholder: type) -> Any:
    """It stands beside its parent's class, as LlamaRMSNorm does beside LlamaModel."""
    ending = placeholder.__name__.removeprefix("_")
    home = vars(sys.modules[type(parent).__module__])
    found = [kind for name, kind in home.items() if name.endswith(ending) and isinstance(kind, type)]
    if len(found) != 1:
        raise pickle.UnpicklingError(f"migrate: cannot tell which {ending} a {type(parent).__name__} had")
    return found[0]


def _restore_norm(norm: Any, original: type) -> None:
    norm.__class__ = original
    vars(norm).pop("weight_offset", None)
    if "variance_epsilon" in vars(norm):
        norm.variance_epsilon = vars(norm).pop("eps")


def _restored_experts(old: nn.Module, original: type, config: Any) -> nn.Module:
    from ferrule.transformers.modules.experts import Experts

    with torch.device("meta"):
        experts = original(config).train(old.training)
    Experts.take_over(experts)
    experts._modules.update(old._modules)
    vars(experts).update({name: value for name, value in vars(old).items() if "hook" in name})
    return experts


def _restore(module: nn.Module, config: Any, dtype: torch.dtype) -> None:
    config = vars(module).get("config", config)
    for name in _OLD_OVERRIDES:
        if vars(module).get(name, ...) is None:
            del vars(module)[name]
    if "shared" in vars(module):
        vars(module).setdefault("activation_dtype", dtype)
    for name, child in module.named_children():
        _restore(child, config, dtype)
        if isinstance(child, _RMSNorm | _RMSNormGated):
            _restore_norm(child, _original_class(module, type(child)))
        elif isinstance(child, _Experts):
            module._modules[name] = _restored_experts(child, _original_class(module, _Experts), config)


def _activation_dtype(model: nn.Module) -> torch.dtype:
    """Routers may stay in fp32 beside it."""
    return min((each.dtype for each in model.parameters()), key=lambda dtype: dtype.itemsize, default=torch.float32)


def _fuse(model: nn.Module) -> None:
    """Not `accelerate`, which would warn about the parts that a pickle holds beside its model."""
    from ferrule.transformers.accelerate import fuse_modules

    fuse_modules(model)


class Unpickler(pickle.Unpickler):
    _is_old = False

    def find_class(self, module: str, name: str) -> Any:
        if module == "ferrule.packed":
            return super().find_class("ferrule.ops.packed", name)
        file = module.removeprefix(_OLD) if module.startswith(_OLD) else ""
        moved = _MOVED.get(f"{file}.{name}") or _MOVED.get(file)
        if not (moved or f"{file}.{name}" in _RENAMED or file in _OLD_MIXINS):
            return super().find_class(module, name)
        self._is_old = True
        return super().find_class(_OLD + moved, name) if moved else _RENAMED.get(f"{file}.{name}")

    def load(self) -> Any:
        result = super().load()
        loaded: list[Any] = [*self.memo.copy().values()] if self._is_old else []
        modules = [each for each in loaded if isinstance(each, nn.Module)]
        children = {child for module in modules for child in module.children()}
        for model in (each for each in modules if each not in children):
            _restore(model, None, _activation_dtype(model))
            _fuse(model)
        return result


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
