"""Linear layers in floating point, and several layers of one input as one product."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops._inference import needs_grad
from ferrule.ops.elementwise import multiply_add
from ferrule.ops.linear import linear
from ferrule.ops.packed import join, whole_of
from ferrule.ops.quant import quantized_matmul
from ferrule.runtime.backends import is_batch_invariant
from ferrule.transformers.modules.quantized import QuantizedLinear
from ferrule.transformers.modules.replacement import is_watched, suits_kernels, vendor_wins_prefill

# Up to here, reading the weight is all that a product costs.
FEW_TOKENS = 8
# Beyond these, PyTorch's fp32 product on the CPU is as fast or faster.
_FLOAT32_TOKENS = 64


def apply_linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, in Ferrule's kernel if it is a plain linear layer that nobody watches."""
    if type(layer) is nn.Linear and not is_watched(layer):
        weight, bias = layer.weight, layer.bias
        is_plain = type(weight) is nn.Parameter and weight.dtype == x.dtype and not needs_grad(x, weight, bias)
        if is_plain and suits_kernels(x) and _is_ours(x):
            return linear(x, weight, bias)
    return layer(x)


def _is_ours(x: Tensor) -> bool:
    tokens, on_cpu = x.shape[:-1].numel(), x.device.type == "cpu"
    # A large batch's decode step can be replayed only if its products are Ferrule's.
    is_step = x.dim() == 3 and x.shape[1] == 1 and (on_cpu or x.dtype == torch.bfloat16)
    if tokens <= FEW_TOKENS or is_step or is_batch_invariant():
        return True
    return not vendor_wins_prefill(x) and (x.dtype != torch.float32 or tokens <= _FLOAT32_TOKENS)


class Projecting(nn.Module):
    """A module that applies several linear layers to its input."""

    @property
    def projection_names(self) -> Sequence[str]:
        raise NotImplementedError

    def join_projections(self) -> None:
        """Stores neighbours of one type end to end. Float weights stay apart, since checkpoints share no storage."""
        layers = [self._modules[name] for name in self.projection_names]
        for kind, run in groupby(layers, lambda layer: layer.type_id if type(layer) is QuantizedLinear else None):
            shared: list[Any] = [layer.shared for layer in run if isinstance(layer, QuantizedLinear)]
            if kind is not None and len(shared) > 1 and whole_of([each.packed for each in shared]) is None:
                for each, part in zip(shared, join([each.packed for each in shared]), strict=True):
                    each.packed = part

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.join_projections()
        return self


def project(module: nn.Module, names: Sequence[str], x: Tensor) -> list[Tensor]:
    """The results of these children, in as few products as their storage allows."""
    layers: list[Any] = [module._modules[name] for name in names]
    results: list[Tensor] = []
    while len(results) < len(layers):
        results += _project_some(x, layers[len(results) :])
    return results


def _project_some(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """The results of the first layer, and of those that are stored with it."""
    for count in range(len(layers), 1, -1):
        run = layers[:count]
        if torch.compiler.is_compiling() or any(type(each) is not QuantizedLinear or is_watched(each) for each in run):
            continue
        if (whole := whole_of([each.shared.packed for each in run])) is not None:
            parts = quantized_matmul(x, whole, run[0].type_id).split_with_sizes([each.out_features for each in run], -1)
            return [
                part if each.bias is None else multiply_add(part, addend=each.bias)
                for each, part in zip(run, parts, strict=True)
            ]
    return [apply_linear(layers[0], x)]
