import torch
from torch import Tensor

from ferrule.native.fallback import fallback


@fallback("linear", "Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias")
def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    out.copy_(x.to(dtype) @ weight.to(dtype).T)
    if bias is not None:
        out.add_(bias)
