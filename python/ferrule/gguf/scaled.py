"""Matrices that a file stores with a factor beside them, as for F8_E4M3 and NVFP4."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.reader import GgufTensor
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType


@dataclass(frozen=True, eq=False)
class ScaledTensor(GgufTensor):
    """It reads as BF16, while `data` is what the file has."""

    stored_type: QuantType = QuantType.F8_E4M3
    scale: Tensor = field(default_factory=Tensor)
    """One for each row."""

    def read(self) -> Tensor:
        data = super().read()
        values = data.float() if self.stored_type == QuantType.F8_E4M3 else dequantize(data, self.stored_type)
        return values.mul_(self.scale).bfloat16()


def _scaled(tensor: GgufTensor, factor: GgufTensor | None) -> GgufTensor:
    rows = tensor.shape[:-1]
    scale = torch.ones(())
    if factor is not None:
        # One for all, or one for each expert or row.
        shape = next(
            (rows[:axes] for axes in range(len(rows) + 1) if rows[:axes].numel() == factor.shape.numel()), None
        )
        if shape is None or not factor.qtype.can_dequantize:
            raise ValueError(f"tensor {factor.name} of shape {list(factor.shape)} does not fit {tensor.name}")
        scale = dequantize(factor.read(), factor.qtype).view([*shape, *[1] * (len(tensor.shape) - len(shape))])
    fields: dict[str, Any] = vars(tensor) | {"qtype": QuantType.BF16}
    return ScaledTensor(**fields, stored_type=tensor.qtype, scale=scale.expand(*rows, 1))


def with_scales_applied(tensors: Mapping[str, GgufTensor], wanted: Collection[str]) -> dict[str, GgufTensor]:
    """A tensor that is `wanted` is a parameter of the model, whatever its name."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        stem = name.removesuffix(".weight")
        if stem == name or not (tensor.qtype.can_dequantize or tensor.qtype == QuantType.F8_E4M3):
            continue
        result.pop(f"{stem}.input_scale", None)  # It is for kernels that round the activations to the same type.
        factor = None if f"{stem}.scale" in wanted else result.pop(f"{stem}.scale", None)
        if factor is not None or tensor.qtype == QuantType.F8_E4M3:
            result[name] = _scaled(tensor, factor)
    return result
