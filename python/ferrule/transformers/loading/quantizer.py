"""A quantizer for Transformers' `from_pretrained`, which packs each matrix as it is read."""

import re
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ferrule.progress import Progress
from ferrule.runtime.quant_type import row_bytes_of
from ferrule.transformers.loading.offload import experts_for_cpu, is_within, parameter_sizes
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.precision import dtype_of_tensor
from ferrule.transformers.modules.quantized import SharedWeight
from ferrule.transformers.quantize.packing import install, pack_part, quantize_matrices
from ferrule.transformers.quantize.plan import plan_types
from ferrule.transformers.quantize.targets import Target

_NAME = "ferrule_load"


@register_quantization_config(_NAME)
class PackingConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, placement: Placement, progress: Progress) -> None:
        self.quant_method: Any = _NAME
        self.placement = placement
        self.progress = lambda *arguments: progress(*arguments)  # A copy of a function is itself.

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _NAME}


class Stopped(BaseException):
    """Carries an error out of `from_pretrained`, which would note an `Exception` and read on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _holds_matrices_as(path: str, dtype: torch.dtype) -> bool:
    if not path.endswith(".safetensors"):
        return False
    name = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}[dtype]
    with safe_open(path, "pt") as file:
        tensors = map(file.get_slice, file.keys())
        return all(each.get_dtype() == name for each in tensors if len(each.get_shape()) > 1)


class Take(ConversionOps):  # type: ignore[misc]
    """Hands each tensor that was read to the quantizer's `take`."""

    def __init__(self, quantizer: Any) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **named: Any) -> dict[str, Any]:
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        return {name: self.quantizer.take(named["model"], name, each) for name, each in tensors.items()}


@register_quantizer(_NAME)
class PackingQuantizer(HfQuantizer):  # type: ignore[misc]
    """While Transformers ties and checks the weights, a packed matrix is a placeholder of one value in the model.

    `finish` then makes the modules quantised ones.
    """

    placement: Placement
    progress: Progress

    def __init__(self, quantization_config: Any, **named: Any) -> None:
        super().__init__(quantization_config, **named)
        self.placement = getattr(quantization_config, "placement", None)  # type: ignore[assignment]
        self.progress = getattr(quantization_config, "progress", lambda *_: None)
        self.parts: dict[str, list[tuple[Target, str]]] = {}
        """Those in each parameter."""

    def _process_model_before_weight_loading(self, model: Any, **named: Any) -> None:
        assert self.placement.quantize is not None
        targets = plan_types(model, self.placement.quantize)
        names = [{each.path + part.parameter for part in each.parts.values()} for each in targets]
        planned = set().union(*names)
        # The model is not tied yet. A weight that will be tied to one in floats stays in floats.
        ties = [set(pair) for pair in model.all_tied_weights_keys.items()]
        floats = set().union(*(pair for pair in ties if not pair <= planned))
        self.targets = [each for each, own in zip(targets, names, strict=True) if not own & floats]
        for target in self.targets:
            for name, part in target.parts.items():
                self.parts.setdefault(target.path + part.parameter, []).append((target, name))
        self.packed: dict[str, dict[str, SharedWeight]] = {}
        self.dtypes = {name: dtype_of_tensor(model, name, self.placement.dtype) for name in model.state_dict()}
        self.on_cpu = experts_for_cpu(model, parameter_sizes(model, self._loaded_bytes), self.placement)
        self.kept_in_fp32 = model._keep_in_fp32_modules_strict
        # Read as fp32, a matrix is not rounded to the activations' dtype before it is quantised.
        if not all(_holds_matrices_as(each, self.placement.dtype) for each in named.get("checkpoint_files") or [""]):
            matrices = {f"^{re.escape(name)}$" for name in self.parts}
            model._keep_in_fp32_modules_strict = {*(self.kept_in_fp32 or ()), *matrices}

    def _loaded_bytes(self, name: str, parameter: Tensor) -> int:
        parts = self.parts.get(name, ())
        packed = sum(row_bytes_of(target.shapes()[part].numel(), target.types[part]) for target, part in parts)
        return packed or parameter.numel() * self.placement.dtype.itemsize

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.parts

    def get_quantize_ops(self) -> Take:
        return Take(self)

    def take(self, model: Any, name: str, values: Tensor) -> Tensor:
        """What goes into the model for a tensor that was read."""
        if name not in self.parts:  # It was stored in one tensor with a matrix.
            return values.to(self.dtypes.get(name, values.dtype))
        shape = model.get_parameter(name).shape
        try:
            if values.shape != shape:
                raise ValueError(f"tensor {name} must have shape {list(shape)}, got {list(values.shape)}")
            device = torch.device("cpu") if is_within(name, self.on_cpu) else self.placement.device
            self.packed[name] = {part: pack_part(target, part, values, device) for target, part in self.parts[name]}
            self.progress("quantising", len(self.packed), len(self.parts))
        except Exception as error:
            raise Stopped(error) from None
        return torch.zeros((), dtype=self.dtypes[name]).expand(shape)

    def finish(self, model: Any) -> None:
        """Leaves the model as `accelerate` would, with no trace of a quantizer."""
        model._keep_in_fp32_modules_strict = self.kept_in_fp32
        tied = {id(model.get_parameter(name)): weights for name, weights in self.packed.items()}
        found = [(target, self._weights_of(target, tied)) for target in self.targets]
        for target, weights in found:
            if weights.keys() == target.parts.keys():
                install(target, weights, target.parameters()[0].dtype)
        if left := [name for name, each in model.named_parameters() if each.numel() > 1 and not any(each.stride())]:
            raise ValueError(f"tensor {left[0]} is tied to a packed matrix, but cannot be packed")
        assert self.placement.quantize is not None
        quantize_matrices(model, self.placement.quantize)  # Those that were cut from a tensor which stays in floats.
        self.progress("quantising", len(self.parts), len(self.parts))
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(module).pop("is_quantized", None)
            vars(getattr(module, "config", module)).pop("quantization_config", None)

    def _weights_of(self, target: Target, tied: dict[int, Any]) -> dict[str, SharedWeight]:
        weights = {}
        for name, part in target.parts.items():
            shared = tied.get(id(target.module.get_parameter(part.parameter)), {}).get(name)
            own = self.packed.get(target.path + part.parameter, {}).get(name, shared)
            # Weights are not tied if the checkpoint gives them different values.
            if own is not None and shared is not None:
                is_same = own is shared or torch.equal(own.packed.unpack(), shared.packed.unpack())
                weights[name] = shared if is_same else own
        return weights

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
