"""Takes each op of a `record` block into the list, and keeps track of the memory that the ops use."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ferrule.runtime.aten_overrides import OVERRIDES
from ferrule.runtime.backends import chosen_backend, has_kernels
from ferrule.runtime.foreign_ops import ForeignOp, bind_foreign_op
from ferrule.runtime.op_list import OpList
from ferrule.runtime.op_traits import Kind, NotRecordableError, Traits, traits_of
from ferrule.runtime.result_shapes import tensors_in
from ferrule.runtime.torch_internals import function_of

_storage_of = Tensor.untyped_storage


class Recorder:
    """Its methods must be called where no mode of PyTorch's sees the ops that they call."""

    def __init__(self) -> None:
        self.op_list = OpList()
        self.foreign_ops: dict[int, ForeignOp] = {}
        self.device: torch.device | None = None
        """Of Ferrule's ops."""
        self.storages: set[UntypedStorage] = set()
        """Keeps alive all that the ops use."""
        self.allocated: set[UntypedStorage] = set()
        self.uncomputed: set[UntypedStorage] = set()
        """Those whose values only a replay gives."""
        self.constants: set[UntypedStorage] = set()
        self.host_reads: dict[UntypedStorage, str] = {}
        """Those whose values Python has seen, each with the method that read it."""

    def call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Records one of Ferrule's ops, or an allocation."""
        traits = traits_of(func)
        is_op = traits.kind is Kind.FERRULE
        if is_op:
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            self.storages.update(map(_storage_of, tensors))
        result = function_of(func)(*args, **kwargs)
        for tensor in result if type(result) is tuple else (result,):
            if tensor is not None:
                storage = tensor.untyped_storage()
                self.storages.add(storage)
                self.allocated.add(storage)
                if is_op:
                    self.uncomputed.add(storage)
        if is_op and self.device is None:
            self.device = tensors[0].device
        if traits.written:
            named = dict(zip(traits.parameters, args, strict=False)) | kwargs
            self.uncomputed.update(map(_storage_of, tensors_in(map(named.get, traits.written))))
        return result

    def call_pytorch(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an op of PyTorch's, as one of Ferrule's if it can."""
        override = OVERRIDES.get(func)
        if override is not None and self._has_kernels_for(tensors_in(args)):
            result = override(self.call, *args, **kwargs)
            if result is not NotImplemented:
                return result
        op, result = bind_foreign_op(func, traits, args, kwargs)
        reads = [each.untyped_storage() for each in op.reads]
        results = [each.untyped_storage() for each in op.results]
        writes = [each.untyped_storage() for each in op.updates] + results
        self.storages.update(reads, writes)
        self.allocated.update(results)
        self.uncomputed.update(writes)
        foreign_id = len(self.foreign_ops)
        self.foreign_ops[foreign_id] = op
        self.op_list.append_foreign(op.name, foreign_id, reads, writes, op.has_side_effects)
        return result

    def take_constant(self, tensor: Tensor) -> Tensor:
        """A later op may change the result of `torch.tensor`, so each replay writes its first values again."""
        storage = tensor.untyped_storage()
        if storage.resizable() and not tensor.is_meta:  # Otherwise it is a NumPy array's memory.
            copy = torch.ops.aten.copy_.default
            self.call_pytorch(copy, traits_of(copy), (tensor, tensor.clone()), {})
            self.uncomputed.discard(storage)
            self.allocated.add(storage)
            self.constants.add(storage)
        return tensor

    def is_constant(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage in self.constants and storage not in self.uncomputed

    def check_computed(self, name: str, tensor: Tensor) -> None:
        if tensor.untyped_storage() in self.uncomputed:
            raise NotRecordableError.of(name, "reads a result, which has no values yet")

    def note_host_read(self, name: str, tensor: Tensor) -> None:
        self.check_computed(name, tensor)
        if not self.is_constant(tensor):
            self.host_reads[tensor.untyped_storage()] = name

    def check_host_reads(self, inputs: set[UntypedStorage]) -> None:
        for storage, name in self.host_reads.items():
            if storage in inputs or storage in self.uncomputed:
                raise NotRecordableError.of(name, "has read a tensor that changes between replays")

    def optimize(self, inputs: set[UntypedStorage], outputs: set[UntypedStorage]) -> None:
        unused = self.op_list.optimize(inputs, self.allocated - inputs - outputs)
        self.storages.difference_update(unused)
        for each in (self.allocated, self.uncomputed, self.constants, self.host_reads):
            each.clear()

    def _has_kernels_for(self, tensors: list[Tensor]) -> bool:
        if not tensors or chosen_backend() == "native":
            return False
        device = tensors[0].device
        for tensor in tensors[1:]:
            if tensor.device != device:
                return False
        if self.device is not None:
            return device == self.device
        # Ferrule's first op binds the recording to its device, and a scalar on the CPU says nothing of where that is.
        return has_kernels(device.type) and (device.type != "cpu" or any(each.dim() > 0 for each in tensors))
