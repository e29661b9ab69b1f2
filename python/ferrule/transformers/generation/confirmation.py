"""Compares a recorded step's logits with the model's own."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.runtime.recording import NotRecordableError
from ferrule.transformers.packed_methods import is_quantized

# Rounding of activations to 8 or 16 bits magnifies the slightest difference between two kernels.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE, _LARGEST_TOLERANCE = 1e-3, 0.05, 0.3
_ONE_ROUNDING = 2**-7


def _difference(got: Tensor, expected: Tensor) -> float:
    got, expected = got.float(), expected.float()
    counts = expected > -1e4  # A model may hide tokens with -inf or the least float.
    return float(((got - expected)[counts].norm() / expected[counts].norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def _rounding_noise(model: nn.Module, step: Callable[[], Tensor]) -> float:
    """How far the logits move if the token's embedding is rounded otherwise."""
    thread = threading.get_ident()

    def nudge(_: nn.Module, __: Any, values: Tensor) -> Tensor:
        signs = torch.arange(values.shape[-1], device=values.device) % 2 - 0.5
        return (values * (1 + _ONE_ROUNDING * signs)).to(values.dtype) if threading.get_ident() == thread else values

    if (embedding := next((each for each in model.modules() if isinstance(each, nn.Embedding)), None)) is None:
        return 0
    plain = step().clone()
    with embedding.register_forward_hook(nudge):
        return _difference(step(), plain)


def check_logits(model: Any, got: Tensor, expected: Tensor, step: Callable[[], Tensor]) -> None:
    """`step` calls the model, and leaves no trace. It shows if the model magnifies rounding more than most do."""
    is_exact = expected.dtype == torch.float32 and not is_quantized(model)
    error = _difference(got, expected)
    if error <= (_EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE):
        return
    if is_exact or error > _LARGEST_TOLERANCE or error > 2 * _rounding_noise(model, step):
        raise NotRecordableError(f"the recorded step's logits differ from the model's by {error:.2g} of their size")
