"""A GGUF file's tensors, under the names and in the order of a Transformers checkpoint."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ferrule.gguf.architectures.layouts import in_pairs
from ferrule.gguf.reader import GgufFile
from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType
from ferrule.transformers.loading.gguf_checkpoint import as_checkpoint

Named = tuple[str, Tensor, QuantType]

# llama.cpp's converter reorders the rows of their q and k heads.
_PAIRS_NEIGHBOURS = ("llama", "mistral", "granite", "granitemoe", "olmo", "smollm3")


class KnownArchitecture:
    """Of those that `ferrule.load` reads, with the same checks."""

    def __init__(self, file: GgufFile, text_config: Any) -> None:
        checkpoint = as_checkpoint(file)
        if ignored := checkpoint.unread_keys:
            warnings.warn(f"{file.paths[0]} has settings that Ferrule ignores: {ignored!r:.400}", stacklevel=2)
        config = checkpoint.model.config
        if (layers := config.num_hidden_layers) != text_config.num_hidden_layers:
            raise ValueError(f"it has {layers} layers, and the config {text_config.num_hidden_layers}")
        text_config.update({field: getattr(config, field) for field in ("vocab_size", "tie_word_embeddings")})
        self._tensors = checkpoint.tensors
        self.float_modules = [
            key.removesuffix(".weight").replace(".experts.", ".experts.0.")
            for key, tensor in self._tensors.items()
            if tensor.qtype.block_size == 1 or tensor.tiling is not None
        ]

    def __iter__(self) -> Iterator[Named]:
        for key, tensor in self._tensors.items():
            if tensor.tiling is not None:  # vLLM's layer cannot put its input in the order of the file's columns.
                yield key, tensor.dequantize(), QuantType.F32
            elif ".experts." in key:
                for expert, matrix in enumerate(tensor.read()):
                    yield key.replace(".experts.", f".experts.{expert}."), matrix, tensor.qtype
            else:
                yield key, tensor.read(), tensor.qtype


class OtherArchitecture:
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
                data = data[in_pairs(len(data), self._model_config.get_head_size()).argsort()]
            yield name.replace("qweight", "weight"), data, FLOAT_TYPES.get(data.dtype, last_type)
