"""Loads a stock Transformers checkpoint, and accelerates it."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from ferrule.progress import Progress
from ferrule.transformers.families import FAMILIES, SUPPORTED
from ferrule.transformers.placement import Placement
from ferrule.transformers.quantizing import quantize_matrices
from ferrule.transformers.replace import replace_norms_and_layers


def _stock_model(name: str, dtype: Any) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Each file format has error classes of its own.
        raise ValueError(f"its checkpoint cannot be read: {error}") from error
    # Transformers would carry on with random values in their place.
    if report["mismatched_keys"]:
        key, found, expected = min(report["mismatched_keys"])
        raise ValueError(f"tensor {key} must have shape {list(expected)}, got {list(found)}")
    if report["missing_keys"]:
        raise ValueError(f"it lacks the tensor {min(report['missing_keys'])}")
    return model


def load_checkpoint(name: str, placement: Placement, progress: Progress) -> tuple[Any, Any]:
    progress("loading", 0, 1)
    model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    if not any(model_type in family.model_types for family in FAMILIES):
        raise ValueError(f"its architecture must be one of {SUPPORTED}, got {model_type!r:.60}")
    # Matrices are quantised from the stored dtype, which saves a wider copy of them all.
    model = _stock_model(name, placement.dtype if placement.quantize is None else "auto")
    progress("loading", 1, 1)

    if placement.quantize is not None:
        quantize_matrices(model, placement.quantize, progress, placement.device, placement.dtype)
        for parameter in model.parameters():  # Not the buffers: the rotary frequencies must stay fp32.
            parameter.data = parameter.data.to(placement.dtype)
        model.config.dtype = placement.dtype
    replace_norms_and_layers(model)
    return model.to(placement.device), AutoTokenizer.from_pretrained(name)
