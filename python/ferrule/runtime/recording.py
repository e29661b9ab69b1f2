"""Keeps a run of op calls, to optimise them and replay them from C++, or as one graph on CUDA."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ferrule.runtime.backends import is_recording, set_recorder
from ferrule.runtime.op_list import place_of
from ferrule.runtime.op_traits import NotRecordableError
from ferrule.runtime.recorder import Recorder
from ferrule.runtime.recording_modes import FunctionMode, OpMode
from ferrule.runtime.replay import Replayer
from ferrule.runtime.scope import Scope
from ferrule.runtime.torch_internals import mode_depths, pop_modes_to, push_modes, set_grad_enabled

__all__ = ["NotRecordableError", "Recording", "record", "record_forward"]

# Python handles Ctrl-C between two runs of this length.
_REPEAT_SECONDS = 0.05


def _storages(name: str, tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for each in listed:
        if not isinstance(each, Tensor):
            raise TypeError(f"optimize: {name} must hold tensors, got {type(each).__name__}")
    return {each.untyped_storage() for each in listed}


class Recording:
    """What `record` yields. It keeps the memory of its calls' tensors alive; they must not be resized."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._is_whole = False
        self._is_optimized = False
        self.has_read_values = False
        """After `optimize`: whether the block read a constant with `tolist` or `numpy`, and so holds its values."""
        self.buffer_bytes = 0
        """After `optimize`: the size of the results and temporaries that it keeps."""
        self._replayer: Replayer | None = None

    def replay(self) -> None:
        """Runs the calls on what their tensors hold now, on the current stream."""
        self._finished("replay").run()

    def optimize(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        """Removes dead ops, runs constant ones only once, and fuses.

        `inputs` are the tensors whose contents change between replays, and `outputs` those that the caller reads.
        Any other tensor from outside the block is constant from now on, unless a recorded op writes it. Any other
        tensor from inside is a temporary, which may never get its values.
        """
        self._check_whole("optimize")
        if self._is_optimized:
            raise RuntimeError("optimize: a recording can be optimised only once")
        self._optimize(_storages("inputs", inputs), _storages("outputs", outputs))

    def optimize_without_constants(self, outputs: Iterable[Tensor]) -> None:
        """For the library's own use. As `optimize`, with every tensor from outside the block as an input."""
        self._optimize(self._recorder.storages - self._recorder.allocated, _storages("outputs", outputs))

    def _optimize(self, varying: set[UntypedStorage], kept: set[UntypedStorage]) -> None:
        recorder = self._recorder
        recorder.check_host_reads(varying)
        self.has_read_values = bool(recorder.host_reads)
        self._is_whole = False  # In case of an interrupt while the two sides disagree.
        buffers = set(recorder.allocated)
        recorder.optimize(varying, kept)
        self.buffer_bytes = sum(each.nbytes() for each in buffers & recorder.storages)
        self._replayer = Replayer(recorder, varying)
        recorder.foreign_ops.clear()  # The replayer has those that are left.
        self._is_whole = self._is_optimized = True

    def run_setup_again(self) -> None:
        """The next replay repeats the ops that `optimize` took out as constant. Call it if a constant has changed."""
        self._finished("run_setup_again").needs_setup = True

    def repeat(self, other: "Recording", goes_on: Tensor, most: int) -> int:
        """For the library's own use, on the CPU. Replays the two in turn, and gives the number of rounds.

        That is from 1 to `most`. No round follows one that leaves the bool `goes_on` false.
        """
        if not (self._finished("repeat").needs_python or other._finished("repeat").needs_python):
            return self._recorder.op_list.repeat(other._recorder.op_list, goes_on, most, _REPEAT_SECONDS)
        self.replay()
        other.replay()
        return 1

    def release(self, caches: list[Tensor]) -> list[bytes]:
        """For the library's own use. No longer keeps these alive, and refuses to run until `move_caches` succeeds."""
        self._finished("release")
        self._is_whole = False
        self._recorder.storages.difference_update(each.untyped_storage() for each in caches)
        return [place_of(each) for each in caches]

    def move_caches(self, places: list[bytes], caches: list[Tensor]) -> bool:
        """Gives the ops caches of another capacity, in the places that `release` returned."""
        self._recorder.storages.update(each.untyped_storage() for each in caches)
        self._is_whole = self._recorder.op_list.move_caches(places, caches)
        if self._replayer is not None:
            self._replayer.forget_graph()
        return self._is_whole

    @property
    def ops(self) -> list[str]:
        """The names of the ops that each replay runs, such as "rms_norm" or "aten.topk"."""
        return [op.name for op in self._finished("ops").step.ops]

    @property
    def foreign_ops(self) -> list[str]:
        """Those of `ops` that are PyTorch's."""
        return [op.name for op in self._finished("foreign_ops").step.foreign_ops]

    def reads(self, tensor: Tensor) -> list[str]:
        """The names of the ops that read the tensor's storage, in the set-up part too."""
        replayer = self._finished("reads")
        ops = replayer.setup.ops + replayer.step.ops
        flags = self._recorder.op_list.readers(tensor.untyped_storage(), len(ops))
        return [op.name for op, is_reader in zip(ops, flags, strict=True) if is_reader]

    def _check_whole(self, method: str) -> None:
        if not self._is_whole or is_recording():
            raise RuntimeError(f"{method}: the recording must have ended without an error, and no other be in progress")

    def _finished(self, method: str) -> Replayer:
        self._check_whole(method)
        if self._replayer is None:
            self._replayer = Replayer(self._recorder, None)
        return self._replayer

    def __reduce__(self) -> Any:
        raise TypeError("a Recording holds addresses, and cannot be copied or pickled")


class _Record(Scope[Recording]):
    def __init__(self, guards_storage: bool) -> None:
        self._guards_storage = guards_storage

    def save(self) -> None:
        if is_recording():
            raise RuntimeError("record: another recording is in progress on this thread")
        self._had_grad = torch.is_grad_enabled()
        self._depths = mode_depths()

    def enter(self) -> Recording:
        self._recording = Recording()
        recorder = self._recording._recorder
        set_recorder(recorder.op_list.handle)
        set_grad_enabled(False)
        push_modes(OpMode(recorder), FunctionMode(recorder, self._guards_storage))
        return self._recording

    def restore(self) -> None:
        pop_modes_to(self._depths)
        set_grad_enabled(self._had_grad)
        set_recorder(None)

    def succeed(self) -> None:
        self._recording._is_whole = True


def record() -> AbstractContextManager[Recording]:
    """The ops in the block are checked and kept, and do not run: their results have no values before a replay.

    Views are free. PyTorch's ops become Ferrule's where they can, and are otherwise replayed as they are. Whatever
    hands values to Python, or has a shape that depends on them, raises `NotRecordableError`.
    """
    return _Record(guards_storage=True)


def record_forward() -> AbstractContextManager[Recording]:
    """`record` for the library's own use. It lets the block take the storage of a result, which only pickling reads."""
    return _Record(guards_storage=False)
