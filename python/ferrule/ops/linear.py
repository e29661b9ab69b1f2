"""GEMM and GEMV with unquantised weights."""

import torch
from torch import Tensor

from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback
from ferrule.ops._inference import call, write
from ferrule.runtime.library import ops

_linear = ops.linear.default
_linear_into = ops.linear_into.default


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in `x`'s dtype. Unlike `quantized_matmul`, it rounds neither operand."""
    return call(_linear, x, weight, bias) if out is None else write(_linear_into, out, x, weight, bias)


@fake("linear")
def _linear_fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@fallback("linear")
def _linear_fallback(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    out.copy_(x.to(dtype) @ weight.to(dtype).T)
    if bias is not None:
        out.add_(bias)
