"""Loads a GGUF file into Ferrule's layers. vllm-gguf-plugin finds the file and its config."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import vllm_gguf_plugin
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm_gguf_plugin.loader import GGUFModelLoader
from vllm_gguf_plugin.quantization.config import GGUFConfig

from ferrule.gguf.architectures import ARCHITECTURES
from ferrule.gguf.reader import read_gguf
from ferrule.vllm.gguf.experts import GgufExpertsMethod
from ferrule.vllm.gguf.linear import GgufEmbeddingMethod, GgufLinearMethod
from ferrule.vllm.gguf.sources import Named, checkpoint_for, tensors_of_adapter, tensors_of_checkpoint
from ferrule.vllm.gguf.store import Store
from ferrule.vllm.hooks import check_overrides
from ferrule.vllm.layers.replacement import missing_kernels, say_why


class FerruleGgufConfig(GGUFConfig):
    def __init__(self) -> None:
        super().__init__()
        self.store = Store()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return GgufExpertsMethod(prefix, self.store, layer.moe_config)
        if isinstance(layer, LinearBase):
            return GgufLinearMethod(prefix, self.store)
        if isinstance(layer, VocabParallelEmbedding):
            return GgufEmbeddingMethod(prefix or "the embedding", self.store)
        return None


class FerruleGgufLoader(GGUFModelLoader):
    _tensors: Callable[[], Iterator[Named]] | None = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        if reason := missing_kernels(current_platform.device_type):
            say_why("gguf", reason)
            return super().load_model(vllm_config, model_config, prefix)
        config = vllm_config.quant_config = FerruleGgufConfig()
        self._tensors = partial(self._source_of(model_config), config.store)
        try:
            return BaseModelLoader.load_model(self, vllm_config, model_config, prefix)
        finally:
            self._tensors, config.store = None, Store()  # They keep the file open.

    def load_weights(self, model: Any, model_config: Any) -> None:
        if self._tensors is None:
            super().load_weights(model, model_config)
        else:
            model.load_weights(self._tensors())

    def _source_of(self, model_config: Any) -> Callable[[Store], Iterator[Named]]:
        path = self._prepare_weights(model_config)
        try:
            file = read_gguf(path)
            is_known = file.metadata.get("general.architecture") in {each.name for each in ARCHITECTURES}
            if is_known and not model_config.is_multimodal_model:
                return partial(tensors_of_checkpoint, checkpoint_for(file, model_config.hf_text_config))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        return partial(tensors_of_adapter, self._prepare_adapter(model_config), model_config)


def install(part: str) -> None:
    check_overrides(FerruleGgufLoader, "load_model", "load_weights", "_prepare_weights", "_prepare_adapter")
    check_overrides(GgufLinearMethod, "apply")
    check_overrides(GgufExpertsMethod, "apply")
    # Whether it registers before or after this, it leaves a subclass of its loader in place.
    vllm_gguf_plugin.register()
    _LOAD_FORMAT_TO_MODEL_LOADER["gguf"] = FerruleGgufLoader  # `register_model_loader` would warn of a clash.
