"""The module that stands in for a model's RMSNorm."""

from torch import Tensor, nn

from ferrule.norm import rms_norm


class RMSNorm(nn.Module):
    """Takes over a stock norm's parameter and hooks, so the model's `state_dict` stays as it was."""

    weight: nn.Parameter

    def __init__(self, stock: nn.Module, weight_offset: float) -> None:
        super().__init__()
        vars(self).update(vars(stock))
        self.eps: float = vars(stock)["eps" if "eps" in vars(stock) else "variance_epsilon"]
        self.weight_offset = weight_offset

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}, weight_offset={self.weight_offset}"
