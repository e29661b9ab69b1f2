"""Reads a checkpoint's first MTP block, which Transformers leaves out of the model."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ferrule.transformers.loading.hub import Hub
from ferrule.transformers.modules.mtp import MtpBlock

# Qwen's names. DeepSeek and GLM store the block as one more layer.
_QWEN_NAMES = {
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "model.norm.",
    "mtp.layers.0.": "model.layers.0.",
}
_OWN_MODULES = ("enorm", "hnorm", "eh_proj")


def _prefixes(layers: int) -> dict[str, str | None]:
    """The first that fits counts. None is for copies of the model's own tensors."""
    layer = f"model.layers.{layers}."
    own: dict[str, str | None] = {f"{layer}{name}.": f"{name}." for name in _OWN_MODULES}
    own |= {f"{layer}shared_head.norm.": "model.norm.", f"{layer}shared_head.": None, f"{layer}embed_tokens.": None}
    return own | {layer: "model.layers.0."} | _QWEN_NAMES


def _renamed(key: str, prefixes: dict[str, str | None]) -> str | None:
    old = next(filter(key.startswith, prefixes), None)
    return None if old is None or (new := prefixes[old]) is None else new + key.removeprefix(old)


def _cached(name: str, hub: Hub, file: str) -> str | None:
    """`from_pretrained` has fetched all that there is."""
    try:
        return cached_file(name, file, **hub.options | {"local_files_only": True})
    except OSError:
        return None


def _read_tensors(name: str, hub: Hub, layers: int) -> dict[str, Tensor]:
    prefixes, files = _prefixes(layers), {SAFE_WEIGHTS_NAME}
    tensors: dict[str, Tensor] = {}
    if _cached(name, hub, SAFE_WEIGHTS_NAME) is None and (index := _cached(name, hub, SAFE_WEIGHTS_INDEX_NAME)):
        weight_map = json.loads(Path(index).read_bytes())["weight_map"]
        files = {file for key, file in weight_map.items() if _renamed(key, prefixes)}
    for path in filter(None, (_cached(name, hub, file) for file in files)):
        with safe_open(path, "pt") as file:
            tensors |= {new: file.get_tensor(key) for key in file.keys() if (new := _renamed(key, prefixes))}  # noqa: SIM118
    return tensors


def _one_layer(config: Any) -> Any:
    config = copy.deepcopy(config)
    fields = {"num_hidden_layers": 1, "vocab_size": 1, "tie_word_embeddings": False, "first_k_dense_replace": 0}
    fields |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # type: ignore[arg-type]
    config.update({name: value for name, value in fields.items() if hasattr(config, name)})
    for name, last in (("layer_types", "full_attention"), ("mlp_layer_types", None)):
        if kinds := getattr(config, name, None):
            setattr(config, name, [last or kinds[-1]])
    return config


def read_mtp_block(name: str, hub: Hub, model: Any, dtype: torch.dtype) -> MtpBlock | None:
    """None if there is none, or none that is known. The model does not need it."""
    config = model.config
    is_plain = config.get_text_config() is config and not getattr(config, "quantization_config", None)
    tensors = _read_tensors(name, hub, getattr(config, "num_hidden_layers", 0)) if is_plain else {}
    own = {each: tensors.pop(f"{each}.weight", None) for each in _OWN_MODULES}
    if any(weight is None for weight in own.values()):
        return None
    tensors |= {f"{each}.weight": torch.zeros(1, config.hidden_size) for each in ("model.embed_tokens", "lm_head")}
    try:
        layer, report = type(model).from_pretrained(
            None, config=_one_layer(config), state_dict=tensors, dtype=dtype, output_loading_info=True
        )
        block = MtpBlock(layer.model)
        for each, weight in own.items():
            block.get_submodule(each).load_state_dict({"weight": weight.to(dtype)}, assign=True)  # type: ignore[union-attr]
    except (AttributeError, RuntimeError, ValueError):
        return None
    return None if report["missing_keys"] or report["unexpected_keys"] else block
