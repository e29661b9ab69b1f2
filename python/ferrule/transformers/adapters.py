"""Transformers' `load_adapter`, on a model with packed weights."""

import re
from typing import Any

from ferrule.transformers.modules.quantized import QuantizedMatrix

# Some versions of Transformers skip DoRA's magnitudes, or the modules that were trained whole, with only a warning.
_WHOLE_TENSORS = re.compile(r"\.(lora_magnitude_vector|modules_to_save)\.")


def _matrices(model: Any) -> dict[str, QuantizedMatrix]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedMatrix)}


def load_adapter(model: Any, *arguments: Any, **named: Any) -> Any:
    """An adapter may bring whole matrices. Transformers casts each to the dtype in the `state_dict`, and assigns it."""
    for module in _matrices(model).values():
        module.assigned = []
    try:
        report = type(model).load_adapter(model, *arguments, **named)
    finally:
        # They now include PEFT's copies.
        assigned = [(name, module, vars(module).pop("assigned", ())) for name, module in _matrices(model).items()]
        for name, module, weights in assigned:
            for values in weights:
                module.take_from_adapter(f"{name}.", values.detach())
    if lost := sorted(key for key in getattr(report, "missing_keys", ()) if _WHOLE_TENSORS.search(key)):
        raise RuntimeError(f"load_adapter: Transformers did not load {lost[0]}; use peft.PeftModel.from_pretrained")
    return report
