"""Opens the folder that a quantised model's `save_pretrained` wrote. See packed_checkpoint.py for the format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from ferrule.ops.packed import PackedWeight, pack
from ferrule.progress import Progress
from ferrule.transformers.loading.assemble import Assembly
from ferrule.transformers.loading.hub import Hub
from ferrule.transformers.loading.offload import experts_for_cpu, is_within, keep_on_cpu
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.sampling import FileGenerationConfig
from ferrule.transformers.loading.skeleton import empty_model
from ferrule.transformers.modules.mtp import MtpBlock
from ferrule.transformers.modules.quantized import SharedWeight
from ferrule.transformers.packed_checkpoint import FORMAT, INDEX_NAME, MTP_PREFIX
from ferrule.transformers.quantize.targets import find_targets


def _read_tensor(path: str, key: str) -> Tensor:
    """The file is opened for each, so that its pages do not stay mapped."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def _wrap(assembly: Assembly) -> None:
    """Finds the layers of a model that came from a GGUF file by their keys."""
    for key in [key for key in assembly.floats if key.endswith(".tiling")]:
        groups, _, size = assembly.floats.pop(key).tolist()
        assembly.tilings[key.replace(".tiling", ".weight")] = groups, size
    for path in [key.removesuffix(".parts.0.weight") for key in assembly.packed if key.endswith(".parts.0.weight")]:
        parts: list[PackedWeight] = []
        while (shared := assembly.packed.pop(f"{path}.parts.{len(parts)}.weight", None)) is not None:
            parts.append(shared.packed)
        assembly.joined[f"{path}.weight"] = parts, assembly.floats.pop(f"{path}.order", None)


def _fill(
    model: Any, index: dict[str, Any], prefix: str, read: Callable[[str], Tensor], placement: Placement
) -> list[str]:
    """Returns the experts that stay on the CPU."""

    def own(table: dict[str, Any]) -> dict[str, Any]:
        keys = (key for key in table if key.startswith(MTP_PREFIX) == bool(prefix))
        return {key.removeprefix(prefix): table[key] for key in keys}

    sizes, types, targets = own(index["bytes"]), own(index["types"]), find_targets(model)
    shapes = {target.key(name): shape for target in targets for name, shape in target.shapes().items()}
    on_cpu = [] if prefix else experts_for_cpu(model, sizes, placement)
    assembly = Assembly(model, targets, placement.dtype)
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        data = read(prefix + key).to("cpu" if is_within(key, on_cpu) else placement.device)
        if key not in types:
            assembly.floats[key] = data.to(assembly.dtype_of(key)) if data.is_floating_point() else data
            continue
        packed = pack(data, types[key])
        if packed.shape != shapes.get(key, packed.shape):
            raise ValueError(f"tensor {key} must have shape {list(shapes[key])}, got {list(packed.shape)}")
        assembly.packed[key] = SharedWeight(packed)
    _wrap(assembly)
    assembly.finish(own(index["ties"]))
    return on_cpu


def _skeleton(fields: dict[str, Any], dtype: torch.dtype) -> Any:
    """Of the class that was saved, since several may share a config."""
    kind = getattr(transformers, fields["architectures"][0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(
            f"it needs the class {fields['architectures'][0]!r:.80}, which the installed Transformers lacks"
        )
    attention = {"attn_implementation": "eager"} if fields["quantization_config"]["eager_attention"] else {}
    with torch.device("meta"):
        return kind._from_config(_config(fields), dtype=dtype, **attention)  # type: ignore[attr-defined]


def _config(fields: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**{name: value for name, value in fields.items() if name != "quantization_config"})


def _load(name: str, fields: dict[str, Any], placement: Placement, hub: Hub, progress: Progress) -> tuple[Any, Any]:
    def path_of(file: str) -> str:
        if Path(file).name != file:
            raise ValueError(f"{INDEX_NAME} must name files in its own folder, got {file!r:.80}")
        return cached_file(name, file, **hub.options)

    index = json.loads(Path(path_of(INDEX_NAME)).read_bytes())
    paths = {file: path_of(file) for file in dict.fromkeys(index["weight_map"].values())}
    total, done = sum(index["bytes"].values()), 0

    def read(key: str) -> Tensor:
        nonlocal done
        progress("loading", done, total)
        done += index["bytes"][key]
        return _read_tensor(paths[index["weight_map"][key]], key)

    model, block = _skeleton(fields, placement.dtype), None
    keep_on_cpu(model, _fill(model, index, "", read, placement))
    if index["mtp_config"] is not None:
        block = MtpBlock(empty_model(_config(index["mtp_config"]), placement.dtype).model)
        _fill(block, index, MTP_PREFIX, read, placement)
        block.to(placement.device)
    model.generation_config = FileGenerationConfig.from_dict(
        json.loads(Path(path_of(GENERATION_CONFIG_NAME)).read_bytes())
    )
    return model.to(placement.device).eval(), block


def load_saved(
    name: str, fields: dict[str, Any], placement: Placement, hub: Hub, progress: Progress
) -> tuple[Any, Any]:
    """The model, and its MTP block or None."""
    if (version := fields["quantization_config"].get("format")) != FORMAT:
        raise ValueError(f"it was saved in format {version!r:.20}, and this release of Ferrule reads format {FORMAT}")
    try:
        return _load(name, fields, placement, hub, progress)
    except (KeyError, TypeError, SafetensorError) as error:
        raise ValueError(f"its checkpoint cannot be read: {error!r}") from error
