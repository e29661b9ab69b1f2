"""Runs a recorded list: Ferrule's ops in C++, and the foreign ops between them from Python."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from ferrule.runtime.cuda_graph import capture, capture_device
from ferrule.runtime.op_list import ListedOp
from ferrule.runtime.recorder import Recorder
from ferrule.runtime.torch_internals import inference_mode, without_autocast
from ferrule.runtime.tracing import Call, is_tracing, report


class Part:
    """The ops of the set-up part, or those of every replay."""

    def __init__(self, recorder: Recorder, ops: list[ListedOp], first: int) -> None:
        self.ops = ops
        self.foreign_ops = [recorder.foreign_ops[op.foreign_id] for op in ops if op.foreign_id is not None]
        self._calls: list[Callable[[], Any]] = []
        for index, op in enumerate(ops):
            if op.foreign_id is not None:
                self._calls.append(recorder.foreign_ops[op.foreign_id].run)
            elif index == 0 or ops[index - 1].foreign_id is not None:
                self._calls.append(partial(recorder.op_list.resume, first + index))

    def run(self) -> None:
        # The buffers may be inference tensors, and the casts of autocast are in the list already.
        with inference_mode(True), without_autocast():
            for call in self._calls:
                call()

    def trace(self, route: str) -> None:
        for op in self.ops:
            report(Call(op.name, op.backend, route + (op.kernels or op.name)))


class Replayer:
    def __init__(self, recorder: Recorder, inputs: Collection[UntypedStorage] | None) -> None:
        self._op_list = recorder.op_list
        ops = self._op_list.list_ops()
        self._first = self._op_list.setup_size()
        self.setup = Part(recorder, ops[: self._first], 0)
        self.step = Part(recorder, ops[self._first :], self._first)
        self.needs_setup = True
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_run = False
        self._device: torch.device | None = None
        """Set while a capture is still to be tried."""
        if self.step.foreign_ops and torch.cuda.is_initialized():
            has_own_ops = len(self.step.ops) > len(self.step.foreign_ops)
            self._device = capture_device(self.step.foreign_ops, recorder.device if has_own_ops else None, inputs)
        self._capturable = self._device

    def run(self) -> None:
        if self.needs_setup and self._first > 0:
            self.setup.run()
            self.needs_setup = _caller_captures()
            if is_tracing():
                self.setup.trace("replay: set-up: ")
        if self.step.foreign_ops:
            is_graph = self._run_with_foreign_ops()
            if is_tracing():
                self.step.trace("graph replay: " if is_graph else "replay: ")
        else:
            self._op_list.resume(self._first)
            if is_tracing():
                self.step.trace("graph replay: " if self._op_list.has_device_graph() else "replay: ")

    @property
    def needs_python(self) -> bool:
        return (self.needs_setup and self._first > 0) or bool(self.step.foreign_ops) or is_tracing()

    def forget_graph(self) -> None:
        """After the ops' addresses have changed. The next replay captures them again."""
        if self._graph is not None:
            self._graph, self._device = None, self._capturable

    def _run_with_foreign_ops(self) -> bool:
        if (self._device is not None or self._graph is not None) and not _caller_captures():
            # The first replay loads the kernels, and may be the only one.
            if self._has_run and self._device is not None:
                self._graph = capture(self._device, self.step.run)
                self._device = None
            if self._graph is not None:
                self._graph.replay()
                return True
        self.step.run()
        self._has_run = True
        return False


def _caller_captures() -> bool:
    """Then ops go into the caller's graph and do not run, and a graph cannot be launched."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
