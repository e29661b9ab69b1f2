"""A GGUF file's tensors as those of the Transformers model that it was converted from."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ferrule.gguf.architectures.layouts import Layout
from ferrule.gguf.architectures.rope import ROPE_TENSORS
from ferrule.gguf.bindings import Binding
from ferrule.gguf.merged import narrowed, split_merged
from ferrule.gguf.reader import GgufTensor
from ferrule.gguf.scaled import with_scales_applied
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType


def _floats(tensor: GgufTensor) -> Tensor:
    return dequantize(tensor.read(), tensor.qtype)


class CheckpointTensor:
    """One of the model's tensors. The file's conventions are undone when it is read."""

    def __init__(self, parts: list[GgufTensor], binding: Binding) -> None:
        self.parts, self._binding, self.shape = parts, binding, binding.shape
        self.nbytes = sum(part.shape.numel() // part.qtype.block_size * part.qtype.block_bytes for part in parts)
        layout, qtype = binding.layout, parts[0].qtype
        is_matrix = len(self.shape) > 1 and parts[0].shape[-1] == self.shape[-1]
        self._keeps_type = is_matrix and layout.decode is None and layout.join is None
        self.is_mixed = self._keeps_type and any(part.qtype != qtype for part in parts)
        """Its rows are in `parts` of several types."""
        self._keeps_type &= not self.is_mixed
        self.qtype = qtype if self._keeps_type else QuantType.F32
        """Of the data that `read` gives."""
        self.tiling: tuple[int, int] | None = None
        """`(groups, size)` if the matrix's input is `[groups, members, size]`, but `read` must leave the columns as
        `[members, groups, size]`, since a block spans several members."""
        if layout.column_tiles is not None:
            tiles, columns = layout.column_tiles(binding.config), self.shape[-1]
            self.tiling = tiles if tiles[1] % qtype.block_size != 0 and columns != tiles[0] * tiles[1] else None

    def row_order(self) -> Tensor | None:
        """For each of the model's rows, the file's."""
        rows = self._binding.layout.rows
        return None if rows is None else rows(self.shape[0], self._binding.config).argsort()

    def _in_order(self, data: Tensor, moves_columns: bool) -> Tensor:
        data = data.reshape(*self.shape[:-1], -1)
        if (order := self.row_order()) is not None:
            data = data[order]
        if moves_columns and (tiles := self._binding.layout.column_tiles) is not None:
            groups, size = tiles(self._binding.config)
            data = data.unflatten(1, (self.shape[-1] // (groups * size), groups, -1)).transpose(1, 2).flatten(1)
        return data

    def read(self) -> Tensor:
        """Still quantised, where the file has it so."""
        if not self._keeps_type:
            return self.dequantize()
        first, *others = (part.read() for part in self.parts)
        return self._in_order(torch.cat([first, *others]) if others else first, self.tiling is None)

    def dequantize(self) -> Tensor:
        """In fp32, and with no tiling."""
        layout, parts = self._binding.layout, list(map(_floats, self.parts))
        values = self._in_order((layout.join or torch.cat)(parts) if len(parts) > 1 else parts[0], True)
        try:
            return values if layout.decode is None else layout.decode(values)
        except ValueError as error:
            raise ValueError(f"tensor {self.parts[0].name} {error}") from None


def _take(left: dict[str, GgufTensor], name: str, *shapes: torch.Size) -> GgufTensor:
    if (tensor := left.pop(name, None)) is None:
        raise ValueError(f"it lacks the tensor {name}")
    # Converters differ on axes of size 1.
    if not any([n for n in tensor.shape if n != 1] == [n for n in shape if n != 1] for shape in shapes):
        raise ValueError(f"tensor {name} must have shape {list(shapes[0])}, got {list(tensor.shape)}")
    if not tensor.qtype.can_dequantize:
        raise ValueError(f"tensor {name} has the type {tensor.qtype.name}, for which there is no kernel")
    return tensor


def match_tensors(
    stored: Mapping[str, GgufTensor], bindings: Mapping[str, Binding], architecture: str, spare: Collection[str]
) -> dict[str, CheckpointTensor]:
    """Raises `ValueError` for a tensor that is missing, left over or misshapen. A module's bias may be missing."""
    shapes = {key: binding.stored_shapes() for key, binding in bindings.items()}
    wanted = {name: shape for parts in shapes.values() for name, shape in parts.items()}
    left = split_merged(with_scales_applied({n: t for n, t in stored.items() if n not in ROPE_TENSORS}, wanted), wanted)
    counts = Counter(name for parts in shapes.values() for name in parts)
    stacks: dict[str, GgufTensor] = {}
    tensors = {}
    for key, binding in bindings.items():
        whole = binding.name.of(binding.name.kind)
        if key.endswith(".bias") and not any(name in left for name in (whole, *shapes[key])):
            continue
        if (index := binding.name.index) is not None:
            stacks[whole] = stacks.get(whole) or _take(left, whole, torch.Size([counts[whole], *binding.shape]))
            parts = [narrowed(stacks[whole], 0, index, 1) if counts[whole] > 1 else stacks[whole]]
        elif whole in left and whole not in shapes[key]:
            parts, binding = [_take(left, whole, binding.shape)], replace(binding, layout=Layout())
        else:
            is_cut = binding.layout.cut is not None
            parts = [_take(left, name, shape, *[binding.shape] * (not is_cut)) for name, shape in shapes[key].items()]
        tensors[key] = CheckpointTensor(parts, binding)
    if unknown := [name for name in left if name not in spare]:
        raise ValueError(f"it has the tensor {unknown[0]!r:.80}, which is no part of a {architecture} model")
    return tensors
