"""`save_pretrained` for a quantised model.

The folder has the `state_dict` in safetensors files, and an index with each tensor's file, bytes, type and tie.
Transformers does not look for files of these names, so it cannot mistake the blocks for floats.
"""

import copy
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from ferrule.transformers.modules.mtp import mtp_block_of
from ferrule.transformers.modules.quantized import ANCHOR, QuantizedMatrix
from ferrule.transformers.private import attention_implementation

METHOD = "ferrule"
FORMAT = 1
INDEX_NAME = "ferrule.safetensors.index.json"
MTP_PREFIX = "mtp_block."
_SHARD_BYTES = 1 << 30  # One shard is in memory beside the model.


def can_save(model: Any) -> bool:
    """Whether `load` could build its class again."""
    is_known = getattr(transformers, type(model).__name__, None) is type(model)
    return (
        is_known
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def _tensors(model: nn.Module, prefix: str) -> Iterator[tuple[str, Any, Callable[[], Tensor]]]:
    """Each key, the object that tied keys share, and a function that gives the values."""
    for path, module in model.named_modules(remove_duplicate=False):
        stem = prefix + path + "." * bool(path)
        if isinstance(module, QuantizedMatrix):
            yield f"{stem}weight", module.shared, module.shared.packed.unpack
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name != ANCHOR and name not in module._non_persistent_buffers_set:
                yield stem + name, tensor, tensor.detach


def _write_shards(model: Any, folder: Path) -> dict[str, Any]:
    block, tensors = mtp_block_of(model), list(_tensors(model, ""))
    if block is not None:
        borrowed = f"{MTP_PREFIX}embed_tokens.", f"{MTP_PREFIX}lm_head."
        tensors += [each for each in _tensors(block, MTP_PREFIX) if not each[0].startswith(borrowed)]
    index: dict[str, Any] = {"weight_map": {}, "bytes": {}, "types": {}, "ties": {}}
    # With names of their own, new shards replace none that the folder's present index needs.
    stem, first_keys, shard = f"ferrule-{uuid4().hex[:8]}", {}, {}  # type: ignore[var-annotated]
    for number, (key, owner, values) in enumerate(tensors, 1):
        if (source := first_keys.setdefault(id(owner), key)) != key:
            index["ties"][key] = source
        else:
            shard[key] = values().cpu().contiguous()
            index["bytes"][key] = shard[key].nbytes
            index["types"] |= {} if isinstance(owner, Tensor) else {key: owner.packed.qtype.name}
        if number == len(tensors) or sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            file = f"{stem}-{len(set(index['weight_map'].values())) + 1:05}.safetensors"
            save_file({key: each.clone() if each._is_view() else each for key, each in shard.items()}, folder / file)
            index["weight_map"] |= dict.fromkeys(shard, file)
            shard = {}
    return index | {"mtp_config": block and block.config.to_dict()}


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """A failed write leaves what the folder had."""
    if getattr(model, "_hf_peft_config_loaded", False):  # Transformers then saves the adapter alone.
        type(model).save_pretrained(model, save_directory, **options)
        return
    if unknown := options.keys() - {"safe_serialization", "max_shard_size", "is_main_process"}:
        raise TypeError(f"save_pretrained: a quantised model takes no argument {min(unknown)}")
    if any(path.endswith(".base_layer") for path, _ in model.named_modules()):
        raise RuntimeError("save_pretrained: the model has PEFT's adapters; save those, and unload them first")
    if not options.get("is_main_process", True):
        return
    folder = Path(save_directory).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if floats := [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        raise FileExistsError(f"save_pretrained: {floats[0]} is of a checkpoint of floats; save to another folder")
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    is_eager = str(attention_implementation(model.config)).endswith("eager")
    config.quantization_config = {"quant_method": METHOD, "format": FORMAT, "eager_attention": is_eager}
    with tempfile.TemporaryDirectory(prefix=".ferrule-", dir=folder) as name:
        staged = Path(name)
        index = _write_shards(model, staged)
        (staged / INDEX_NAME).write_text(json.dumps(index, indent=1, default=str), encoding="utf-8")
        config.to_json_file(staged / "config.json")
        model.generation_config.to_json_file(staged / "generation_config.json")
        mode = (staged / INDEX_NAME).stat().st_mode  # safetensors lets only the owner read its files.
        old = list(folder.glob("ferrule-*-[0-9][0-9][0-9][0-9][0-9].safetensors"))
        for path in sorted(staged.iterdir(), key=lambda path: path.suffix == ".json"):
            path.chmod(mode)
            path.replace(folder / path.name)
    for path in old:
        path.unlink()
