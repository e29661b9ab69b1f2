"""Runs a layer's experts on the CPU, for a model whose other weights are on a GPU."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ferrule.runtime.backends import is_recording

_modules: WeakValueDictionary[int, Any] = WeakValueDictionary()


def run_on_cpu(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if not is_recording():
        return module.compute(x.cpu(), ids.cpu(), weights.cpu()).to(x.device)
    # A recording stays on one device, so to it the whole round trip is one foreign op.
    _modules[id(module)] = module
    return _cpu_experts(x, ids, weights, id(module))


@torch.library.custom_op("ferrule_host::cpu_experts", mutates_args=())
def _cpu_experts(x: Tensor, ids: Tensor, weights: Tensor, module_id: int) -> Tensor:
    return run_on_cpu(_modules[module_id], x, ids, weights)


@_cpu_experts.register_fake
def _cpu_experts_fake(x: Tensor, ids: Tensor, weights: Tensor, module_id: int) -> Tensor:
    return x.new_empty(x.shape)
