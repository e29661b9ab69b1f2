"""Brings a step's outcome to the host."""

import torch
from torch import Tensor


class HostCopy:
    """On a GPU, work that is launched after the copy does not delay it."""

    def __init__(self, values: Tensor) -> None:
        self._done = None
        if values.is_cuda:
            self._values = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
            self._done = torch.cuda.current_stream(values.device).record_event()
        else:
            self._values = values.cpu()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._values
