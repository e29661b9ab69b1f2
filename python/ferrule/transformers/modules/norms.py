"""The modules that stand in for a model's norms. Each takes over a stock norm's parameter and hooks, so the model's
`state_dict` stays as it was."""

from typing import Literal

from torch import Tensor, nn

from ferrule.ops.norm import add_rms_norm, gated_rms_norm, rms_norm
from ferrule.transformers.extension import is_watched


class _Norm(nn.Module):
    weight: nn.Parameter

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        vars(self).update(vars(stock))
        self.eps: float = vars(stock)["eps" if "eps" in vars(stock) else "variance_epsilon"]


class RMSNorm(_Norm):
    def __init__(self, stock: nn.Module, weight_offset: float) -> None:
        super().__init__(stock)
        self.weight_offset = weight_offset

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}, weight_offset={self.weight_offset}"


class GatedRMSNorm(_Norm):
    """Set `route` to choose between the fused and the split kernels."""

    route: Literal["auto", "fused", "split"] = "auto"

    def __init__(self, stock: nn.Module) -> None:
        super().__init__(stock)
        self.activation: Literal["silu", "sigmoid"] = gate_activation(stock) or "silu"

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        return gated_rms_norm(
            hidden_states, gate, self.weight, self.eps, activation=self.activation, route=self.route, out=out
        )

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}, activation={self.activation}"


def gate_activation(stock: nn.Module) -> Literal["silu", "sigmoid"] | None:
    """None for one that the op does not have."""
    name = getattr(stock, "activation", "silu")
    if name in ("silu", "swish"):
        return "silu"
    return "sigmoid" if name == "sigmoid" else None


def add_and_norm(norm: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`norm(total), total`, in one kernel unless somebody watches or has replaced the norm."""
    if type(norm) is RMSNorm and not is_watched(norm) and x.dtype == residual.dtype:
        return add_rms_norm(x, residual, norm.weight, norm.eps, weight_offset=norm.weight_offset)
    total = residual + x
    return norm(total), total
