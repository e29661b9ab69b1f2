"""Says why a model's logits are not finite. Sampling from them would give token 0, or end the process on a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import LogitsProcessor

from ferrule.ops.packed import PackedWeight
from ferrule.ops.quant import dequantize
from ferrule.transformers.modules.quantized import QuantizedMatrix

_VALUES_AT_ONCE = 1 << 24


def _is_finite(weight: PackedWeight) -> bool:
    rows = weight.unpack().flatten(0, -2).split(max(1, _VALUES_AT_ONCE // weight.shape[-1]))
    return all(dequantize(part, weight.qtype).isfinite().all() for part in rows)


def _bad_tensors(model: nn.Module) -> Iterator[str]:
    yield from (name for name, weight in model.named_parameters() if not weight.float().isfinite().all())
    for name, module in model.named_modules():
        if isinstance(module, QuantizedMatrix) and not _is_finite(module.weight):
            yield f"{name}.weight"
    yield from (name for name, buffer in model.named_buffers() if not buffer.float().isfinite().all())


def not_finite_error(model: nn.Module) -> RuntimeError:
    cause = "no weight is NaN or infinite, so an activation has overflowed"
    if name := next(_bad_tensors(model), None):
        cause = f"the tensor {name} holds NaN or infinity"
    elif any(each.dtype == torch.float16 for each in model.parameters()):
        cause += "; use bfloat16 or float32 in place of float16"
    return RuntimeError(f"generate: the logits are not finite: {cause}")


class RefuseNan(LogitsProcessor):  # type: ignore[misc]
    """For Transformers' own loops. Other processors may have put in infinities."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.isnan().any():
            raise not_finite_error(self._model)
        return scores
