"""A linear layer whose rows a GGUF file has as several matrices of different types."""

from typing import Any

import torch
from torch import Tensor, nn

from ferrule.transformers.modules.quantized import Mixable, QuantizedLinear


class JoinedLinear(Mixable, nn.Linear):
    """Output `i` is number `order[i]` of the parts' outputs, end to end. Stored pickles name this class."""

    order: Tensor | None

    def __init__(self, parts: list[QuantizedLinear], order: Tensor | None, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.parts = nn.ModuleList(parts)
        self.in_features, self.out_features = parts[0].in_features, sum(part.out_features for part in parts)
        self.register_buffer("order", order)
        self.register_parameter("bias", bias)

    def _joined(self, pieces: list[Any], axis: int) -> Tensor:
        whole = torch.cat(pieces, axis)
        return whole if self.order is None else whole.index_select(axis, self.order)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantised copy."""
        return self._joined([part.weight for part in self.parts], 0)

    def forward(self, input: Tensor) -> Tensor:
        product = self._joined([part(input) for part in self.parts], -1)
        return product if self.bias is None else product.add_(self.bias)
