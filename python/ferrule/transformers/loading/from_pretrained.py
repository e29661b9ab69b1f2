"""Ferrule as a `quantization_config` of Transformers' `from_pretrained`."""

import copy
from typing import Any

import torch
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from ferrule.gguf.reader import read_gguf
from ferrule.runtime.devices import default_dtype
from ferrule.runtime.quant_type import QuantTypeLike
from ferrule.transformers.accelerate import fuse_modules
from ferrule.transformers.loading.checkpoint import own_memory
from ferrule.transformers.loading.gguf_model import build_model, build_mtp_block
from ferrule.transformers.loading.offload import keep_on_cpu
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.quantizer import PackingQuantizer
from ferrule.transformers.modules.mtp import attach_mtp_block
from ferrule.transformers.packed_checkpoint import METHOD
from ferrule.transformers.quantize import mix_of


@register_quantization_config(METHOD)
class FerruleConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """With `gguf_file`, the weights stay packed. `quantize` is as for `ferrule.load`."""

    def __init__(self, quantize: QuantTypeLike | None = None, **stored: Any) -> None:
        if "format" in stored:
            raise ValueError("Ferrule has saved this quantised model, and ferrule.load opens it")
        if unknown := stored.keys() - {"quant_method"}:
            raise TypeError(f"FerruleConfig takes no argument {min(unknown)}")
        self.quant_method: Any = METHOD
        self.quantize = None if quantize is None else mix_of("FerruleConfig", quantize).name.lower()


@register_quantizer(METHOD)
class FerruleQuantizer(PackingQuantizer):
    """Transformers reads fewer of a GGUF file's settings than `load` does. So its model only stands in for that one."""

    def __init__(self, quantization_config: FerruleConfig, **named: Any) -> None:
        super().__init__(copy.copy(quantization_config), **named)
        self.quantization_config.quant_method = QuantizationMethod.GGUF  # No other may be given a GGUF file.
        self._mix = quantization_config.quantize and mix_of("FerruleConfig", quantization_config.quantize)
        self._path: str | None = None
        self._device = torch.device("cpu")

    def update_device_map(self, device_map: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map or "cpu"}
        if len(places) != 1 or places & {"disk", "balanced", "balanced_low_0", "sequential"}:
            raise ValueError(f"Ferrule runs a model on one device, got the device_map {device_map!r:.80}")
        place = places.pop()
        self._device = torch.device(place if place != "auto" else torch.accelerator.current_accelerator(True) or "cpu")

    def read_header(self, gguf_file: str) -> None:
        self._path = gguf_file

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        return dtype or default_dtype(self._device)

    def get_state_dict(self, checkpoint_file: str, model: Any) -> dict[str, torch.Tensor]:
        dtypes = model._get_dtype_plan(self.placement.dtype)
        model._keep_in_fp32_modules = model._keep_in_fp32_modules_strict = None if dtypes else ()
        return {
            key: torch.zeros((), dtype=each.dtype, device="cpu").expand(each.shape)
            for key, each in model.state_dict().items()
        }

    def _process_model_before_weight_loading(self, model: Any, **named: Any) -> None:
        self.placement = Placement(self._device, model.config.dtype, self._mix or None)
        if self._path is None and not self._mix:
            raise ValueError("FerruleConfig needs a gguf_file, or a type to quantize to")
        if self._path is None:
            super()._process_model_before_weight_loading(model, **named)
        elif not model.can_generate():
            raise ValueError(
                f"with FerruleConfig, a GGUF file loads as a causal language model, not {type(model).__name__}"
            )
        else:
            model.all_tied_weights_keys = {}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        block = None
        if self._path is None:
            self.finish(model)
            keep_on_cpu(model, self.on_cpu)
            own_memory(model.to(self._device))
        else:
            file = read_gguf(self._path)
            built, block = build_model(file, self.placement, self.progress), build_mtp_block(file, self.placement)
            built.config.name_or_path = built.name_or_path = model.name_or_path
            model.__class__, model.__dict__ = type(built), vars(built)
        fuse_modules(model)
        if block is not None:
            fuse_modules(block)
            attach_mtp_block(model, block)
        return model
