"""The modules that stand in for `nn.Linear` and `nn.Embedding`, over GGUF weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import quantize, quantized_embedding, quantized_matmul
from ferrule.runtime.quant_type import QuantType, row_bytes_of

# For widths that are no multiple of 256, as llama.cpp chooses.
_NARROW_BLOCK_TYPES = {QuantType.Q4_K: QuantType.Q5_0, QuantType.Q6_K: QuantType.Q8_0}


def type_for_width(qtype: QuantType, width: int) -> QuantType | None:
    """None if the width fits no block."""
    return next((each for each in (qtype, _NARROW_BLOCK_TYPES.get(qtype, qtype)) if width % each.block_size == 0), None)


def quantize_matrix(values: Tensor, qtype: QuantType, device: torch.device) -> PackedWeight | None:
    fitting = type_for_width(qtype, values.shape[-1])
    return None if fitting is None else pack(quantize(values.detach().to(device), fitting), fitting)


@dataclass(eq=False)
class SharedWeight:
    """Tied modules hold the same one, so they stay tied when the model moves."""

    packed: PackedWeight


class QuantizedMatrix(nn.Module):
    """A module whose `weight` is a `PackedWeight`. Its `state_dict` holds the GGUF bytes."""

    def __init__(self, shared: SharedWeight) -> None:
        super().__init__()
        self.shared = shared
        self.type_id = int(shared.packed.qtype)

    @property
    def weight(self) -> PackedWeight:
        return self.shared.packed

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, {self.weight.qtype.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        moved = fn(torch.empty(0, dtype=torch.uint8, device=self.weight.device))
        self.shared.packed = self.weight.to(moved.device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight.unpack()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "weight"
        *outer, width = self.weight.shape
        shape = [*outer, row_bytes_of(width, self.type_id)]
        stored = state_dict.get(key)
        if stored is None:
            missing_keys.append(key)
        elif stored.dtype != torch.uint8 or list(stored.shape) != shape:
            error_msgs.append(
                f"{key} must be {self.weight.qtype.name} bytes, uint8 {shape}, got {stored.dtype} {list(stored.shape)}"
            )
        else:
            self.shared.packed = pack(stored.to(self.weight.device), self.type_id)
        rest = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


class QuantizedLinear(QuantizedMatrix):
    def __init__(self, shared: SharedWeight, bias: nn.Parameter | None) -> None:
        super().__init__(shared)
        self.out_features, self.in_features = shared.packed.shape
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        product = quantized_matmul(x, self.shared.packed, self.type_id)
        return product if self.bias is None else product.add_(self.bias)


class TiledLinear(QuantizedLinear):
    """Its input is `[groups, members, size]`, flattened, and its columns are `[members, groups, size]`.

    They cannot be put in the input's order, since a block spans several members.
    """

    def __init__(self, plain: QuantizedLinear, groups: int, size: int) -> None:
        super().__init__(plain.shared, plain.bias)
        self.input_shape = groups, self.in_features // (groups * size), size
        # With this key, its `state_dict` fits no layer that would misread the columns.
        self.register_buffer("tiling", torch.tensor(self.input_shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.of_tiles(x.unflatten(-1, self.input_shape).transpose(-3, -2).flatten(-3))

    def of_tiles(self, x: Tensor) -> Tensor:
        return super().forward(x)


class QuantizedEmbedding(QuantizedMatrix):
    scale: Tensor

    def __init__(self, shared: SharedWeight, scale: float, dtype: torch.dtype) -> None:
        super().__init__(shared)
        self.num_embeddings, self.embedding_dim = shared.packed.shape
        self.is_scaled = scale != 1
        # As a buffer it follows `model.to(dtype)`, and so carries the dtype of the rows too.
        self.register_buffer("scale", torch.tensor(scale, dtype=dtype, device=shared.packed.device), persistent=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        rows = quantized_embedding(input_ids, self.shared.packed, self.type_id, self.scale.dtype)
        return rows.mul_(self.scale) if self.is_scaled else rows


def stand_in(stock: nn.Module, shared: SharedWeight, dtype: torch.dtype) -> QuantizedMatrix:
    """The quantised form of a linear layer or an embedding."""
    if isinstance(stock, nn.Linear):
        return QuantizedLinear(shared, stock.bias).train(stock.training)
    return QuantizedEmbedding(shared, getattr(stock, "scalar_embed_scale", 1.0), dtype).train(stock.training)
