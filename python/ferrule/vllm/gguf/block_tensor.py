"""A float tensor that only notes where its values lie in a GGUF file.

vLLM's models each have their own code to cut, reorder and join a checkpoint's matrices. It runs unchanged on these
tensors, and moves addresses in place of values. A weight whose rows stay whole can then be given the file's blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType
from ferrule.runtime.result_shapes import map_tensors
from ferrule.runtime.torch_internals import wrapper_tensor
from ferrule.vllm.gguf.store import UNSET, ZEROS, CutBlockError, Store

_aten = torch.ops.aten


def _compact(addresses: Tensor) -> Tensor:
    """With a size of 1 for each axis that is broadcast."""
    return addresses[tuple(slice(1 if stride == 0 else None) for stride in addresses.stride())]


class BlockTensor(Tensor):
    """A value's address is the sum of `starts` and `columns`. Each is broadcast along the other's axes."""

    store: Store
    starts: Tensor
    columns: Tensor
    finished: Any  # What the layers that share it compute with, once it is loaded.
    __torch_function__ = nn.Parameter.__torch_function__  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, store: Store, starts: Tensor, columns: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
        starts, columns = torch.broadcast_tensors(starts, columns)
        tensor = wrapper_tensor(cls, starts.shape, dtype, device)
        tensor.store, tensor.starts, tensor.columns = store, starts, columns
        return tensor

    @classmethod
    def stored(cls, store: Store, shape: torch.Size, qtype: QuantType, read: Callable[[], Tensor]) -> "BlockTensor":
        columns = torch.arange(shape[-1], device="cpu")
        return cls(store, store.add(shape, qtype, read), columns, torch.float32, columns.device)

    @classmethod
    def empty(cls, store: Store, shape: tuple[int, ...], dtype: torch.dtype) -> "BlockTensor":
        starts, columns = torch.full((*shape[:-1], 1), UNSET, device="cpu"), torch.arange(shape[-1], device="cpu")
        return cls(store, starts, columns, dtype, torch.get_default_device())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BlockTensor(shape={list(self.shape)})"

    def untyped_storage(self) -> torch.UntypedStorage:
        """vLLM asks for it to find tied weights."""
        return self.starts.untyped_storage()

    def _like(self, starts: Tensor, columns: Tensor) -> "BlockTensor":
        return BlockTensor(self.store, starts, columns, self.dtype, self.device)

    def has_rows(self) -> bool:
        """Whether each of its rows is a piece of one row of a matrix."""
        if self.dim() == 0 or self.numel() == 0:
            return False
        starts, columns = _compact(self.starts), _compact(self.columns)
        is_split = starts.shape[-1] == 1 and columns.numel() == columns.shape[-1] == self.shape[-1]
        return is_split and bool((columns.diff() == 1).all())

    def _with_rows(self, starts: Tensor) -> "BlockTensor":
        return self._like(starts, torch.arange(self.shape[-1], device="cpu"))

    def _own_copy(self) -> "BlockTensor":
        if self.has_rows():
            return self._with_rows(self._row_starts().contiguous())
        return self._like(_compact(self.starts).clone(), _compact(self.columns).clone())

    def _row_starts(self) -> Tensor:
        """As `[..., 1]`."""
        starts = self.starts[..., :1]
        return starts.where(starts < 0, starts + self.columns[..., :1])

    def is_loaded(self) -> bool:
        return not (_compact(self.starts) == UNSET).any()

    def blocks(self) -> Iterator[tuple[QuantType, Tensor]]:
        """Its rows as bytes, with neighbours of one type as one matrix. It must have rows."""
        return self.store.blocks(self._row_starts().flatten(), self.shape[-1])

    def floats(self) -> Tensor:
        values = None
        if self.has_rows():
            with suppress(CutBlockError):
                values = torch.cat([dequantize(data, qtype, self.dtype) for qtype, data in self.blocks()])
        if values is None:
            values = self.store.values(self.starts.where(self.starts < 0, self.starts + self.columns))
        return values.view(self.shape).to(self.device, self.dtype)

    def _copy(self, source: Tensor, non_blocking: bool = False) -> "BlockTensor":
        if self.numel() == 0:
            return self
        if not self.has_rows() and self.dim() > 1 and self.mT.has_rows():  # type: ignore[attr-defined]
            self.mT.copy_(source.expand(self.shape).mT)
            return self
        self._check_whole_rows()
        source = source.expand(self.shape)
        if not (isinstance(source, BlockTensor) and source.store is self.store and source.has_rows()):
            values = _floats(source).to("cpu", self.dtype, copy=True)
            source = BlockTensor.stored(self.store, values.shape, FLOAT_TYPES[self.dtype], lambda: values)
        self.starts[..., :1] = source._row_starts()
        return self

    def _fill(self, value: float = 0) -> "BlockTensor":
        if value != 0:
            return self._copy(torch.tensor(value, device="cpu"))
        if self.numel() > 0:
            self._check_whole_rows()
            self.starts[..., 0] = ZEROS
        return self

    def _check_whole_rows(self) -> None:
        width = self.columns.untyped_storage().nbytes() // self.columns.itemsize
        if not (self.has_rows() and self.shape[-1] == width and _compact(self.columns).min() == 0):
            raise ValueError("vLLM writes a part of a matrix's rows, which a GGUF file's blocks cannot fill")

    def _view(self, func: Any, arguments: Any, named: Any) -> Any:
        starts, columns = (func(each, *arguments, **named) for each in (self.starts, self.columns))
        return self._like(starts, columns) if isinstance(starts, Tensor) else list(map(self._like, starts, columns))

    def _reshape(self, shape: Any) -> Any:
        """It says that it is contiguous, so PyTorch asks for a view even where the addresses need a copy."""
        for tensor in (self, self._own_copy()):
            try:
                return tensor._view(_aten.view.default, (shape,), {})
            except RuntimeError:
                continue
        return self.floats().view(shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensor, arguments, named = args[0], args[1:], kwargs or {}
        if isinstance(tensor, BlockTensor):
            if func in (_aten.view.default, _aten._unsafe_view.default):
                return tensor._reshape(*arguments)
            if func.is_view and func not in (_aten.as_strided.default, _aten.view.dtype):
                return tensor._view(func, arguments, named)
            dtype = named.get("dtype") or tensor.dtype
            if func in (_aten.clone.default, _aten._to_copy.default) and dtype in FLOAT_TYPES:
                copy = tensor._own_copy()
                return BlockTensor(tensor.store, copy.starts, copy.columns, dtype, named.get("device") or tensor.device)
            if func is _aten.copy_.default:
                return tensor._copy(*arguments)
            if func in (_aten.fill_.Scalar, _aten.zero_.default):
                return tensor._fill(*arguments)
            if func.overloadpacket.__name__.endswith("_"):
                return tensor._copy(func(tensor.floats(), *map_tensors(_floats, arguments), **named))
            if func is _aten.index.Tensor and len(arguments[0]) < tensor.dim() and tensor.has_rows():
                return tensor._with_rows(func(tensor._row_starts(), *arguments))
        elif func is _aten.cat.default and (joined := _cat(*args, **named)) is not None:
            return joined
        return func(*map_tensors(_floats, args), **named)


def _floats(tensor: Tensor) -> Tensor:
    return tensor.floats() if isinstance(tensor, BlockTensor) else tensor


def _cat(tensors: list[Any], dim: int = 0) -> BlockTensor | None:
    first = tensors[0]
    if not all(isinstance(each, BlockTensor) and each.has_rows() for each in tensors) or (dim + 1) % first.dim() == 0:
        return None
    if len({each.shape[-1] for each in tensors}) > 1:
        return None
    return first._with_rows(torch.cat([each._row_starts() for each in tensors], dim))
