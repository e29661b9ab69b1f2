"""Captures a replay that has foreign ops as one CUDA graph. PyTorch must do it, since its ops allocate."""

import gc
import threading
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage

from ferrule.runtime.foreign_ops import ForeignOp
from ferrule.runtime.scope import Scope
from ferrule.runtime.torch_internals import inference_mode, release_graph_pool


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # cuBLAS keeps a workspace for each stream that it has met.
        self.side_streams: dict[torch.device, torch.cuda.Stream] = {}


_state = _ThreadState()


def capture_device(
    ops: Iterable[ForeignOp], ferrule_device: torch.device | None, inputs: Collection[UntypedStorage] | None
) -> torch.device | None:
    """The CUDA device whose graph can hold all the ops, if any. With no `inputs` given, any tensor may be one."""

    def is_baked_in(op: ForeignOp, tensor: Tensor) -> bool:
        """A kernel takes a scalar on the CPU by value, so a graph never sees it change."""
        is_constant = inputs is not None and tensor.untyped_storage() not in inputs
        return tensor.is_cpu and tensor.dim() == 0 and is_constant and op.name not in ("aten.copy_", "aten._to_copy")

    devices = set() if ferrule_device is None else {ferrule_device}
    for op in ops:
        if op.name.startswith("ferrule_host."):  # It waits for the GPU.
            return None
        devices.update(each.device for each in (*op.updates, *op.results))
        devices.update(each.device for each in op.reads if not is_baked_in(op, each))
    device = devices.pop() if len(devices) == 1 else None
    return device if device is not None and device.type == "cuda" else None


class _Capture(Scope[None]):
    """`torch.cuda.graph` would synchronise the device and empty the allocator's cache."""

    def __init__(self, device: torch.device) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.has_ended = False
        self.is_broken = False
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        if device not in _state.side_streams:
            _state.side_streams[device] = torch.cuda.Stream(device)
        self._side = _state.side_streams[device]

    def save(self) -> None:
        self._outer_device = torch.cuda.current_device()
        self._outer_stream = torch.cuda.current_stream(self._device)
        self._collects = gc.isenabled()

    def enter(self) -> None:
        gc.disable()  # Destroying another graph would invalidate the capture.
        torch.cuda.set_device(self._device)
        self._side.wait_stream(self._outer_stream)
        torch.cuda.set_stream(self._side)
        # The generator makes tensors here that all later graphs update, in inference mode or not.
        with inference_mode(False):
            self.graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def restore(self) -> None:
        if torch.cuda.current_stream(self._device) == self._side and torch.cuda.is_current_stream_capturing():
            self._end()
        torch.cuda.set_stream(self._outer_stream)
        self._outer_stream.wait_stream(self._side)
        torch.cuda.set_device(self._outer_device)
        if self._collects:
            gc.enable()

    def _end(self) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # An interrupted capture may be empty.
                self.graph.capture_end()
            self.has_ended = True
        except RuntimeError:
            self.is_broken = True
            with suppress(RuntimeError):
                release_graph_pool(self._device, self._pool)


def capture(device: torch.device, launch: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
    """A graph of the kernels of `launch`, none of which has run. None if they cannot be captured."""
    scope = _Capture(device)
    try:
        with scope:
            launch()
    except Exception:  # If the fault is not the capture's, a plain replay raises it again.
        return None
    finally:
        if scope.is_broken:
            # The default generator refuses to draw until a capture has ended well.
            with suppress(RuntimeError), _Capture(device):
                pass
    return scope.graph if scope.has_ended else None
