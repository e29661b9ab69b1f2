"""Opens pickled models of earlier releases: `torch.load(path, pickle_module=ferrule.migrate, weights_only=False)`.

As with `pickle`, open only files that you trust.
"""

import pickle
from types import SimpleNamespace
from typing import IO, Any

_OLD_OVERRIDES = ("_valid_auto_compile_criteria", "get_compiled_call", "save_pretrained")
_MOVED = {
    "ferrule.packed": "ferrule.ops.packed",
    "ferrule.transformers.matrices": "ferrule.transformers.modules.quantized",
    **{
        f"ferrule.transformers.{name}": f"ferrule.transformers.modules.{name}"
        for name in ("attention", "deltanet", "experts", "latent_attention", "mlp", "norms")
    },
}


class Unpickler(pickle.Unpickler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._models: list[Any] = []

    def _replay_hooks(self, model: Any) -> SimpleNamespace:
        self._models.append(model)
        return SimpleNamespace(has_faster_call=None, faster_call=None)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("ferrule.transformers.generation", "ReplayHooks"):
            return self._replay_hooks
        if (module, name) == ("ferrule.transformers.replace", "_refuse_to_save"):
            return None
        return super().find_class(_MOVED.get(module, module), name)

    def load(self) -> Any:
        from ferrule.models import accelerate

        result = super().load()
        for model in self._models:
            for name in _OLD_OVERRIDES:
                if vars(model).get(name, ...) is None:
                    del vars(model)[name]
            accelerate(model)
        return result


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
