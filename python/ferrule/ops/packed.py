"""Weights in the layout that their device runs fastest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.ops._fakes import derive_fakes
from ferrule.ops._fallback import fallback
from ferrule.runtime.backends import runs_on_cpu_backend
from ferrule.runtime.library import ops
from ferrule.runtime.quant_type import QuantType, QuantTypeLike, type_id, width_of

# The values of ferrule::WeightLayout.
GGUF_ORDER = 0
INTERLEAVED = 1
_PANEL_ROWS = 16


class PackedWeight:
    """What `pack` returns. Ops take it in place of GGUF bytes. Its layout is private: a pickle holds GGUF bytes."""

    def __init__(self, data: Tensor, qtype: int, layout: int) -> None:
        self._data = data
        self._type_id = qtype
        self._layout = layout
        self._whole: PackedWeight | None = None  # Of which it is some rows.

    @property
    def qtype(self) -> QuantType:
        return QuantType(self._type_id)

    @property
    def shape(self) -> torch.Size:
        """In values, as `dequantize` gives them."""
        *outer, row_bytes = self._data.shape
        return torch.Size([*outer, width_of(row_bytes, self._type_id)])

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.numel()

    def unpack(self) -> Tensor:
        """A copy of the GGUF bytes, on the same device."""
        return ops.pack.default(self._data, self._type_id, self._layout, GGUF_ORDER)

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        target = torch.empty(0, device=device).device
        if target == self.device:
            return self
        data = (self._data if self._layout == GGUF_ORDER else self.unpack()).to(target)
        return pack(data, self._type_id) if target.type == "cpu" else PackedWeight(data, self._type_id, GGUF_ORDER)

    def __reduce__(self) -> tuple[Callable[..., "PackedWeight"], tuple[Any, ...]]:
        return pack, (self.unpack(), self._type_id)

    def __repr__(self) -> str:
        return f"PackedWeight({self.qtype.name}, shape={list(self.shape)}, device='{self.device}')"


def unwrap(op: str, weight: Tensor | PackedWeight, qtype: QuantTypeLike) -> tuple[Tensor, int, int]:
    """The data, type id and layout that `torch.ops.ferrule` takes."""
    wanted = type_id(op, qtype)
    if isinstance(weight, PackedWeight):
        if weight._type_id != wanted:
            raise ValueError(
                f"{op}: qtype must be the packed weight's {weight.qtype.name}, got {QuantType(wanted).name}"
            )
        return weight._data, wanted, weight._layout
    if not isinstance(weight, Tensor):
        raise TypeError(f"{op}: weight must be a tensor or a PackedWeight, got {type(weight).__name__}")
    return weight, wanted, GGUF_ORDER


def pack(weight: Tensor | PackedWeight, qtype: QuantTypeLike) -> PackedWeight:
    """Copies GGUF bytes into the fastest layout for their device. The copy is no larger."""
    data, wanted, layout = unwrap("pack", weight, qtype)
    interleaves = data.device.type == "cpu" and QuantType(wanted).block_size > 1 and runs_on_cpu_backend()
    to_layout = INTERLEAVED if interleaves else GGUF_ORDER
    return PackedWeight(ops.pack.default(data.detach(), wanted, layout, to_layout).view(torch.uint8), wanted, to_layout)


derive_fakes("pack")


@fallback("pack", "Tensor(a!) out, Tensor weight")
def _pack_fallback(out: Tensor, weight: Tensor) -> None:
    out.copy_(weight)


def join(matrices: Sequence[PackedWeight]) -> Sequence[PackedWeight]:
    """The same matrices as parts of one copy, or as they are if they cannot be multiplied together."""
    forms = {(each._type_id, each._layout, each.device, each._data.shape[1:]) for each in matrices}
    if len(forms) > 1 or any(len(each._data) % _PANEL_ROWS for each in matrices):
        return matrices
    whole = PackedWeight(torch.cat([each._data for each in matrices]), matrices[0]._type_id, matrices[0]._layout)
    parts = [
        PackedWeight(rows, whole._type_id, whole._layout)
        for rows in whole._data.split([len(each._data) for each in matrices])
    ]
    for part in parts:
        part._whole = whole
    return parts


def whole_of(parts: Sequence[PackedWeight]) -> PackedWeight | None:
    """The matrix that `join` made of exactly these, in this order."""
    whole, offset = parts[0]._whole, 0
    for part in parts:
        if part._whole is not whole or part._data.storage_offset() != offset:
            return None
        offset += part.nbytes
    return whole if whole is not None and offset == whole.nbytes else None


# Stored pickles name this function, those of 0.1.0 by the second name. It runs nothing but checks and a copy.
torch.serialization.add_safe_globals([pack, (pack, "ferrule.packed.pack")])
