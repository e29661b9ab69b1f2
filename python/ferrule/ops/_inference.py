"""Lets ops run with gradients on. A backward pass through one raises when it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled


def needs_grad(*arguments: object) -> bool:
    if not is_grad_enabled():
        return False
    for argument in arguments:  # noqa: SIM110 - a generator would double the time of this hot check
        if isinstance(argument, Tensor) and argument.requires_grad:
            return True
    return False


# An op, so that a traced backward pass holds the error until it runs.
@torch.library.custom_op("ferrule_autograd::refuse", mutates_args=())
def _refuse(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("Ferrule's ops are for inference only, and have no backward pass")


@_refuse.register_fake
def _refuse_fake(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Callable[..., Any], *arguments: Any) -> Any:
        ctx.inputs = [
            (a.shape, a.dtype) if isinstance(a, Tensor) and a.is_floating_point() else None for a in arguments
        ]
        return op(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[None if form is None else _refuse(gradients[0], *form) for form in ctx.inputs]


def call_with_grad(op: Callable[..., Any], *arguments: Any) -> Any:
    """`op(*arguments)`, with results that are part of the autograd graph."""
    # As views, since the compiler refuses a tensor that comes twice.
    return _WithoutBackward.apply(op, *(a.view_as(a) if isinstance(a, Tensor) else a for a in arguments))


def write_with_grad(into: Callable[..., None], outs: Sequence[Tensor], *arguments: Any) -> None:
    """`into(*outs, *arguments)`, by way of new tensors, so that autograd sees `outs` change."""
    forms = [(out.shape, out.dtype, out.device) for out in outs]

    def functional(*inputs: Any) -> tuple[Tensor, ...]:
        fresh = tuple(torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in forms)
        into(*fresh, *inputs)
        return fresh

    for out, result in zip(outs, call_with_grad(functional, *arguments), strict=True):
        out.copy_(result)


def write(into: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
    """Runs the `out=` form of an op with one result."""
    if needs_grad(out, *arguments) and isinstance(out, Tensor):
        write_with_grad(into, [out], *arguments)
    else:
        into(out, *arguments)
    return out


def write_pair(into: Callable[..., None], outs: tuple[Tensor, Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    """Likewise for two results."""
    if needs_grad(*outs, *arguments):
        write_with_grad(into, outs, *arguments)
    else:
        into(*outs, *arguments)
    return outs


def call(op: Callable[..., Any], *arguments: Any) -> Any:
    """Runs the form of an op that returns new tensors."""
    return call_with_grad(op, *arguments) if needs_grad(*arguments) else op(*arguments)


def call_with_state(
    op: Callable[..., Tensor], into: Callable[..., None], out: Tensor | None, states: Sequence[Tensor], *arguments: Any
) -> Tensor:
    """Runs an op that changes `states`, which take no part in the graph, in the form that `out` asks for."""
    if not needs_grad(out, *states, *arguments):
        return op(*states, *arguments) if out is None else write(into, out, *states, *arguments)
    plain = [each.detach() if isinstance(each, Tensor) else each for each in (*states, *arguments)]
    if out is None:
        result = op(*plain)
    else:
        into(result := torch.empty_like(out), *plain)
    result = call_with_grad(lambda values, *_: values.clone(), result, *arguments)
    return result if out is None else out.copy_(result)
