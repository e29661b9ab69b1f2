"""Quantises a checkpoint into a GGUF file. Transformers reads it, and each tensor is written as it comes."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ferrule.gguf.tokenizer.export import tokenizer_metadata
from ferrule.gguf.writer import write_gguf
from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantType, row_bytes_of
from ferrule.transformers.export.description import check_read_back, keys_for
from ferrule.transformers.export.lazy_checkpoint import lazy_tensors, weight_files
from ferrule.transformers.export.tensors import FileTensors
from ferrule.transformers.loading.checkpoint import check_not_quantized, read_config_fields, read_whole
from ferrule.transformers.loading.hub import Hub
from ferrule.transformers.loading.quantizer import Stopped, Take
from ferrule.transformers.loading.sampling import sampling_metadata
from ferrule.transformers.loading.skeleton import empty_model
from ferrule.transformers.loading.sources import find_gguf
from ferrule.transformers.quantize.mixes import MIXES, Mix

TYPES = MIXES | {kind.name.lower(): Mix(kind.name, kind) for kind in (QuantType.F16, QuantType.BF16, QuantType.F32)}
_NAME = "ferrule_export"
_QUANTIZATION_VERSION = 2


@register_quantization_config(_NAME)
class _Reading(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, take: Callable[[str, Tensor], None]) -> None:
        self.quant_method: Any = _NAME
        self.take = lambda name, values: take(name, values)  # A copy of a function is itself.

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _NAME}


@register_quantizer(_NAME)
class _Reader(HfQuantizer):  # type: ignore[misc]
    """Hands on each tensor under the model's name for it, and leaves a placeholder of one value in the model."""

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        state = model.state_dict()
        self._shapes = {name: each.shape for name, each in state.items()}
        # Only the matrices are known to fit the dtype that is asked for.
        vectors = {f"^{name}$" for name, each in state.items() if each.dim() < 2}
        model._keep_in_fp32_modules_strict = vectors

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return True

    def get_quantize_ops(self) -> Take:
        return Take(self)

    def take(self, model: Any, name: str, values: Tensor) -> Tensor:
        if self._shapes.get(name) == values.shape:  # Transformers reports any other.
            try:
                self.quantization_config.take(name, values)
            except Exception as error:
                raise Stopped(error) from None
        return values.new_zeros(()).expand(values.shape)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


def _generation_config(name: str, config: Any, hub: Hub) -> Any:
    try:
        return GenerationConfig.from_pretrained(name, **hub.options)
    except OSError:  # A checkpoint need not have one.
        return GenerationConfig.from_model_config(config)


def _general_metadata(name: str, architecture: str, mix: Mix) -> dict[str, Any]:
    import gguf

    kinds = gguf.LlamaFileType.__members__
    file_type = next(kinds[each] for each in (f"MOSTLY_{mix.name}", f"MOSTLY_{mix.name}_S", "ALL_F32") if each in kinds)
    return {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": os.path.basename(os.path.abspath(name)).encode(errors="replace").decode(),
        "general.file_type": int(file_type),
        "general.quantization_version": _QUANTIZATION_VERSION,
    }


class Export:
    """Making one checks all that can be checked without reading a weight."""

    def __init__(self, name: str, mix: Mix, hub: Hub) -> None:
        self.name = name = os.path.expanduser(name)
        if find_gguf(name, None, hub) is not None:
            raise ValueError("it is a GGUF file already, and quantize needs a checkpoint of Transformers")
        fields, self.hub = read_config_fields(name, hub)
        check_not_quantized(fields)
        self._config = AutoConfig.from_pretrained(name, **self.hub.options)
        self._model = model = empty_model(self._config, torch.float32)
        self.tensors = FileTensors(model, mix)
        text, architecture = self._config.get_text_config(), self.tensors.architecture
        keys = keys_for(text, architecture)
        check_read_back(model, architecture, keys, {name: shape for name, (shape, _) in self.tensors.forms.items()})
        self._tables = {name: keys.pop(name) for name in list(keys) if isinstance(keys[name], Tensor)}

        self.tokenizer = AutoTokenizer.from_pretrained(name, **self.hub.options)
        generation = _generation_config(name, self._config, self.hub)
        ends = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id or []
        self.metadata = (
            _general_metadata(name, architecture.name, mix)
            | {f"{architecture.name}.{key}": value for key, value in keys.items()}
            | sampling_metadata(generation)
            | tokenizer_metadata(self.tokenizer, architecture.name, text.vocab_size, ends)
        )

    @property
    def has_towers(self) -> bool:
        """They are not written."""
        return self._config.get_text_config() is not self._config

    def _read(self, take: Callable[[str, Tensor], None]) -> None:
        options = {"config": self._config, "quantization_config": _Reading(take)}
        if paths := weight_files(self.name, self.hub):
            tensors, dtype = lazy_tensors(paths)
            read_whole(type(self._model), None, state_dict=tensors, dtype=dtype, **options)
        else:
            read_whole(type(self._model), self.name, dtype=torch.float32, **self.hub.options, **options)

    def write(self, path: Path, importance: dict[str, Tensor], device: torch.device, progress: Progress) -> None:
        keys_in: dict[str, list[str]] = {}
        for key, part in self.tensors.parts.items():
            keys_in.setdefault(part.parameter, []).append(key)
        sizes = {name: each.numel() for name, each in self._model.state_dict().items() if name in keys_in}
        total, ties, digests = sum(sizes.values()), self._model.all_tied_weights_keys, {}  # type: ignore[var-annotated]
        forms = (
            self.tensors.forms
            | self.tensors.zeros
            | {name: (each.shape, QuantType.F32) for name, each in self._tables.items()}
        )

        def take(name: str, values: Tensor) -> None:
            name = ties.get(name, name)
            if name in ties.values():
                digest = hashlib.sha256(values.contiguous().view(torch.uint8).numpy().data).digest()
                if digests.setdefault(name, digest) != digest:
                    raise ValueError(f"its config ties {name} to a tensor that has other values")
            if sizes.pop(name, None) is not None:
                for key in keys_in[name]:
                    self.tensors.write(key, values.to(device), importance, write)
                progress("quantising", total - sum(sizes.values()), total)

        with write_gguf(path, self.metadata, forms) as write:
            for name, table in self._tables.items():
                write(name, 0, table)
            for name, (shape, qtype) in self.tensors.zeros.items():
                write(name, 0, torch.zeros(row_bytes_of(shape.numel(), qtype), dtype=torch.uint8))
            self._read(take)
