"""The matrices of a GGUF file in one address space, in which each value has a number."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType, row_bytes_of

# In place of a row's address.
UNSET, ZEROS = -1, -2


class Matrix(NamedTuple):
    first: int
    width: int
    qtype: QuantType
    read: Callable[[], Tensor]

    def rows(self) -> Tensor:
        """As bytes."""
        return self.read().contiguous().view(torch.uint8).view(-1, row_bytes_of(self.width, self.qtype))


class CutBlockError(ValueError):
    pass


class Store:
    def __init__(self) -> None:
        self._matrices: list[Matrix] = []
        self._end = 0

    def add(self, shape: torch.Size, qtype: QuantType, read: Callable[[], Tensor]) -> Tensor:
        """Returns the address of each row. Nothing is read yet."""
        self._matrices.append(Matrix(self._end, shape[-1], qtype, read))
        starts = torch.arange(shape[:-1].numel(), device="cpu") * shape[-1] + self._end
        self._end += shape.numel()
        return starts.view(*shape[:-1], 1)

    def _owners(self, addresses: Tensor) -> Tensor:
        """The index of each address's matrix, or -1."""
        firsts = torch.tensor([matrix.first for matrix in self._matrices], dtype=torch.int64, device="cpu")
        return torch.bucketize(addresses, firsts, right=True) - 1

    def blocks(self, starts: Tensor, width: int) -> Iterator[tuple[QuantType, Tensor]]:
        """The bytes of the rows at `starts [N]`, with neighbours of one type as one matrix."""
        owners = self._owners(starts)
        if (owners < 0).all():
            yield QuantType.F32, torch.zeros(len(starts), 4 * width, dtype=torch.uint8, device="cpu")
            return
        # Rows of zeros take the type before them. A block of zero bytes has a scale of 0, or codes of 0.
        places = torch.arange(len(starts), device="cpu").masked_fill(owners < 0, int((owners >= 0).int().argmax()))
        types = torch.tensor([matrix.qtype.value for matrix in self._matrices], device="cpu")
        numbers, counts = types[owners[places.cummax(0).values]].unique_consecutive(return_counts=True)
        sizes = counts.tolist()
        for number, some, their in zip(numbers.tolist(), starts.split(sizes), owners.split(sizes), strict=True):
            yield QuantType(number), self._gather(QuantType(number), some, their, width)

    def _gather(self, qtype: QuantType, starts: Tensor, owners: Tensor, width: int) -> Tensor:
        row_bytes = row_bytes_of(width, qtype)
        gathered = torch.zeros(len(starts), row_bytes, dtype=torch.uint8, device="cpu")
        for owner in owners[owners >= 0].unique().tolist():
            matrix = self._matrices[owner]
            offsets, data = starts - matrix.first, matrix.rows()
            for column in (offsets[owners == owner] % matrix.width).unique().tolist():
                if column % qtype.block_size or width % qtype.block_size:
                    raise CutBlockError(
                        f"each would get {width} values of a row, and {qtype.name} has blocks of {qtype.block_size}"
                    )
                (places,) = ((owners == owner) & (offsets % matrix.width == column)).nonzero(as_tuple=True)
                cut = data.narrow(1, row_bytes_of(column, qtype), row_bytes)
                for some in places.split(4096):  # So that no second copy of a whole matrix is made.
                    gathered[some] = cut[offsets[some] // matrix.width]
        return gathered

    def values(self, addresses: Tensor) -> Tensor:
        """In fp32, for addresses in any order."""
        owners, values = self._owners(addresses), torch.zeros(addresses.shape, dtype=torch.float32, device="cpu")
        for owner in owners[owners >= 0].unique().tolist():
            matrix, own = self._matrices[owner], owners == owner
            values[own] = dequantize(matrix.rows(), matrix.qtype).flatten()[addresses[own] - matrix.first]
        return values
