"""Loads a GGUF file into Ferrule's layers. vllm-gguf-plugin finds the file and its config."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import vllm_gguf_plugin
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm_gguf_plugin.loader import GGUFModelLoader
from vllm_gguf_plugin.quantization.config import GGUFConfig

from ferrule.gguf.reader import read_gguf
from ferrule.ops.quant import dequantize
from ferrule.vllm.gguf.experts import GgufExpertsMethod
from ferrule.vllm.gguf.linear import GgufEmbeddingMethod, GgufLinearMethod
from ferrule.vllm.gguf.sources import KnownArchitecture, Named, OtherArchitecture
from ferrule.vllm.layers.replacement import missing_kernels, say_why

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Those whose vLLM classes take the tensors as `load` names them.
_KNOWN_TYPES = {
    *("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("gemma3", "gemma3_text", "deepseek_v2", "deepseek_v3", "youtu"),
}


class FerruleGgufConfig(GGUFConfig):
    """Serves each layer that has blocks in any of its parts."""

    def __init__(self, unquantized_modules: list[str] | None = None) -> None:
        super().__init__(unquantized_modules)
        self._served: set[str] = set()
        self._mappers: list[Any] = []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self._mappers.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            stem = prefix[: prefix.index("experts")]
            is_served = self._claim([f"{stem}experts.0.{name}" for name in _PROJECTIONS])
            return GgufExpertsMethod(prefix, layer.moe_config) if is_served else None
        stem, dot, name = prefix.rpartition(".")
        parts = [stem + dot + part for part in self.packed_modules_mapping.get(name, [name])]
        if isinstance(layer, LinearBase):
            return GgufLinearMethod(prefix) if self._claim(parts) else UnquantizedLinearMethod()
        if isinstance(layer, VocabParallelEmbedding):
            name = prefix or "model.embed_tokens"  # Llama gives it none.
            return GgufEmbeddingMethod(name) if self._claim([name]) else UnquantizedEmbeddingMethod()
        return None

    def _claim(self, parts: list[str]) -> bool:
        has_blocks = any(part not in self.unquantized_modules for part in parts)
        self._served.update(parts if has_blocks else ())
        return has_blocks

    def serves(self, weight_name: str) -> bool:
        names = [re.sub(r"\.experts\.\d+\.", ".experts.0.", weight_name).removesuffix(".weight")]
        for mapper in self._mappers:
            names = mapper.apply_list(names)
        return not self._served.isdisjoint(names)


class FerruleGgufLoader(GGUFModelLoader):
    _config: FerruleGgufConfig | None = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        if reason := missing_kernels(current_platform.device_type):
            say_why("gguf", reason)
            return super().load_model(vllm_config, model_config, prefix)
        self._source = self._source_of(model_config)
        self._config = vllm_config.quant_config = FerruleGgufConfig(self._source.float_modules)
        return BaseModelLoader.load_model(self, vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if self._config is None:
            super().load_weights(model, model_config)
        else:
            model.load_weights(_for_vllm(self._source, self._config))

    def _source_of(self, model_config: Any) -> KnownArchitecture | OtherArchitecture:
        text_config = model_config.hf_text_config
        if model_config.is_multimodal_model or text_config.model_type not in _KNOWN_TYPES:
            return OtherArchitecture(self._prepare_adapter(model_config), model_config)
        path = self._prepare_weights(model_config)
        try:
            return KnownArchitecture(read_gguf(path), text_config)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error


def _for_vllm(tensors: Iterable[Named], config: FerruleGgufConfig) -> Iterator[tuple[str, Tensor]]:
    for name, data, qtype in tensors:
        if config.serves(name):
            stem = name.removesuffix("weight")
            yield f"{stem}qweight_type", torch.tensor(qtype.value)
            yield f"{stem}qweight", data.view(torch.uint8)
        else:  # A model may keep a layer from quantisation.
            yield name, dequantize(data, qtype) if qtype.block_size > 1 else data


def install(part: str) -> None:
    # Whether it registers before or after this, it leaves a subclass of its loader in place.
    vllm_gguf_plugin.register()
    _LOAD_FORMAT_TO_MODEL_LOADER["gguf"] = FerruleGgufLoader  # `register_model_loader` would warn of a clash.
