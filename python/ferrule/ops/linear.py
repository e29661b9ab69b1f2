"""Products with unquantised weights."""

from torch import Tensor

from ferrule.ops._inference import call, write
from ferrule.runtime.library import ops

_linear = ops.linear.default
_linear_into = ops.linear_into.default


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in `x`'s dtype. Unlike `quantized_matmul`, it rounds neither operand."""
    return call(_linear, x, weight, bias) if out is None else write(_linear_into, out, x, weight, bias)
