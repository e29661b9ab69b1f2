"""A GGUF file's tensors, under the names and in the order of a Transformers checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.reader import GgufFile, GgufTensor
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType
from ferrule.transformers.families.llama import with_heads_in_halves
from ferrule.transformers.families.qwen_hybrid import has_tiled_inputs
from ferrule.transformers.loading.gguf_model import empty_model, family_of, match_parameters
from ferrule.transformers.modules.norms import RMSNorm

Named = tuple[str, Tensor, QuantType]

# llama.cpp's converter reorders the rows of their q and k heads.
_PAIRS_NEIGHBOURS = ("llama", "mistral", "granite", "granitemoe", "olmo", "smollm3")


def _as_floats(tensor: GgufTensor) -> GgufTensor:
    return replace(tensor, qtype=QuantType.F32, data=dequantize(tensor.read(), tensor.qtype), _shard=None)


class KnownFamily:
    """Of those that `ferrule.load` reads, with the same checks."""

    def __init__(self, file: GgufFile, text_config: Any) -> None:
        family, self._form = family_of(file)
        self._model = empty_model(file, family, self._form, torch.float32)
        self._matches = match_parameters(file, self._form, self._model)
        config = self._model.config
        if config.num_hidden_layers != text_config.num_hidden_layers:
            raise ValueError(
                f"it has {config.num_hidden_layers} layers, and the config {text_config.num_hidden_layers}"
            )
        text_config.update({field: getattr(config, field) for field in ("vocab_size", "tie_word_embeddings")})
        self.float_modules = [
            key.removesuffix(".weight").replace(".experts.", ".experts.0.")
            for key, tensor in self._matches.items()
            if tensor.qtype.block_size == 1 or has_tiled_inputs(tensor, config)
        ]

    def __iter__(self) -> Iterator[Named]:
        for key, stored in self._matches.items():
            module = self._model.get_submodule(key.rpartition(".")[0])
            is_norm = isinstance(module, RMSNorm)
            tensor = _as_floats(stored) if is_norm or has_tiled_inputs(stored, self._model.config) else stored
            data = self._form.reorder(tensor, self._model.config)
            if ".experts." in key:
                for expert, matrix in enumerate(data):
                    yield key.replace(".experts.", f".experts.{expert}."), matrix, tensor.qtype
            else:
                yield key, data - module.weight_offset if is_norm else data, tensor.qtype


class OtherFamily:
    """As an adapter of vllm-gguf-plugin reads it."""

    def __init__(self, adapter: Any, model_config: Any) -> None:
        self._adapter, self._model_config = adapter, model_config
        self.float_modules: list[str] = adapter.load_spec.unquantized_modules

    def __iter__(self) -> Iterator[Named]:
        is_paired = self._model_config.hf_text_config.model_type in _PAIRS_NEIGHBOURS
        last_type = QuantType.F32
        for name, data in self._adapter.prepare_weights(self._model_config):
            if name.endswith("qweight_type"):
                last_type = QuantType(int(data))
                continue
            if is_paired and name.rpartition(".")[0].endswith((".q_proj", ".k_proj")):
                data = with_heads_in_halves(data, self._model_config.get_head_size())
            yield name.replace("qweight", "weight"), data, FLOAT_TYPES.get(data.dtype, last_type)
