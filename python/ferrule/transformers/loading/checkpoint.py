"""Loads a Transformers checkpoint, and accelerates it."""

import re
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
)
from transformers.utils import CONFIG_NAME, cached_file

from ferrule.gguf.reader import stamp_of
from ferrule.progress import Progress
from ferrule.transformers.loading.hub import Hub
from ferrule.transformers.loading.mtp_checkpoint import read_mtp_block
from ferrule.transformers.loading.offload import experts_for_cpu, keep_on_cpu, parameter_sizes
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.quantizer import PackingConfig, Stopped
from ferrule.transformers.loading.saved import load_saved
from ferrule.transformers.loading.sources import no_such_file
from ferrule.transformers.modules.mtp import MtpBlock
from ferrule.transformers.packed_checkpoint import METHOD
from ferrule.transformers.quantize import quantize_matrices

# Older models stored these buffers, which follow from the config.
_OLD_BUFFERS = re.compile(r"(^|\.)(masked_bias|inv_freq|position_ids|causal_mask|(attn|attention)\.bias)$")


def read_config_fields(name: str, hub: Hub) -> tuple[dict[str, Any], Hub]:
    """And the Hub's arguments for the other files of the same commit."""
    try:
        path = cached_file(name, CONFIG_NAME, **hub.options)
        return PreTrainedConfig.get_config_dict(path)[0], hub.pinned_to(path)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise FileNotFoundError(f"{no_such_file(name)}. Nor could it be had from the Hub: {error}") from error


def is_saved_by_ferrule(fields: dict[str, Any]) -> bool:
    return (fields.get("quantization_config") or {}).get("quant_method") == METHOD


def _is_decoder(kind: Any, fields: dict[str, Any]) -> bool:
    """BERT and Whisper have a causal-LM class too, which would give nonsense from their usual checkpoints."""
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING and not (fields.get("is_decoder") or fields.get("causal"))
    is_saved_as_one = any(str(each).endswith("ForCausalLM") for each in fields.get("architectures") or ())
    return kind in MODEL_FOR_CAUSAL_LM_MAPPING and (
        is_saved_as_one or not (is_encoder or fields.get("is_encoder_decoder"))
    )


def check_config(fields: dict[str, Any], placement: Placement) -> None:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(f"its architecture must be one that the installed Transformers knows, got {model_type!r:.60}")
    if not (is_saved_by_ferrule(fields) or _is_decoder(CONFIG_MAPPING[model_type], fields)):
        raise ValueError(
            f"its architecture must be a causal language model, got {model_type!r:.60}; "
            "load it with Transformers, and pass it to ferrule.accelerate"
        )
    if placement.quantize is not None:
        check_not_quantized(fields)


def check_not_quantized(fields: dict[str, Any]) -> None:
    if quantization := fields.get("quantization_config") or (fields.get("text_config") or {}).get(
        "quantization_config"
    ):
        method = quantization.get("quant_method")
        raise ValueError(f"it is quantised already, by {method!r:.60}, and quantize needs a checkpoint of floats")


def read_whole(kind: Any, name: str | None, **options: Any) -> Any:
    """`kind.from_pretrained`, for a checkpoint that must have exactly the model's tensors."""
    try:
        model, report = kind.from_pretrained(name, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    except Stopped as stopped:
        raise stopped.error from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Each file format has error classes of its own.
        raise ValueError(f"its checkpoint cannot be read: {error}") from error
    # Transformers would carry on with random values in their place, or without them.
    if report["mismatched_keys"]:
        key, found, expected = min(report["mismatched_keys"])
        raise ValueError(f"tensor {key} must have shape {list(expected)}, got {list(found)}")
    if report["missing_keys"]:
        raise ValueError(f"it lacks the tensor {min(report['missing_keys'])}")
    unread = [key for key in report["unexpected_keys"] if not _OLD_BUFFERS.search(key)]
    if left := [key for key in unread if not _is_in_draft_layer(key, model.config)]:
        raise ValueError(
            f"it has the tensor {min(left)!r:.80}, which is no part of the model that its config describes"
        )
    return model


def _read_model(name: str, placement: Placement, hub: Hub, progress: Progress) -> Any:
    options = {} if placement.quantize is None else {"quantization_config": PackingConfig(placement, progress)}
    model = read_whole(AutoModelForCausalLM, name, dtype=placement.dtype, **hub.options, **options)
    if options:
        on_cpu = model.hf_quantizer.on_cpu
        model.hf_quantizer.finish(model)
    elif getattr(model, "is_quantized", False):  # Another library's modules cannot be packed.
        on_cpu = []
    else:
        on_cpu = experts_for_cpu(model, parameter_sizes(model, lambda _, each: each.nbytes), placement)
    keep_on_cpu(model, on_cpu)
    return model


def _is_in_draft_layer(key: str, config: Any) -> bool:
    text = config.get_text_config()
    drafts = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None) or 0
    return any(f".layers.{text.num_hidden_layers + index}." in key for index in range(drafts))


def _watching_files(name: str, progress: Progress) -> Progress:
    """Transformers maps the weights, so a file that changes would change them, or end the process."""
    paths = [path for pattern in ("*.safetensors", "*.bin") for path in Path(name).glob(pattern)]
    stamps = {path: stamp_of(path.stat()) for path in paths}

    def report(stage: str, done: int, total: int) -> None:
        progress(stage, done, total)
        for path, stamp in stamps.items():
            if stamp_of(path.stat()) != stamp:
                raise OSError(f"{path} changed while it was being read")

    return report


def own_memory(model: Any) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.untyped_storage().resizable():  # It is a view of a mapped file.
            tensor.data = tensor.data.clone()


def load_checkpoint(
    name: str, fields: dict[str, Any], placement: Placement, hub: Hub, progress: Progress
) -> tuple[Any, MtpBlock | None]:
    progress = _watching_files(name, progress)
    progress("loading", 0, 1)
    if is_saved_by_ferrule(fields):
        return load_saved(name, fields, placement, hub, progress)
    model = _read_model(name, placement, hub, progress)
    own_memory(model.to(placement.device))
    if (block := read_mtp_block(name, hub, model, placement.dtype)) is not None:
        if placement.quantize is not None:
            quantize_matrices(block, placement.quantize)
        own_memory(block.to(placement.device))
    progress("loading", 1, 1)
    return model, block
