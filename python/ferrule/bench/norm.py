"""Gemma's norm in bf16, plain and with the residual, beside a copy of the same bytes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule.bench.timing import Case, Plan, copies_for, timer

_SHAPES = [(1, 4096), (64, 4096), (8192, 4096), (138144, 128)]
_EPS = 1e-6


def _eager_norm(x: Tensor, weight: Tensor) -> Tensor:
    values = x.float()
    return (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + _EPS) * (1 + weight.float())).to(x.dtype)


def _eager(inputs: Tensor, outputs: Tensor, weight: Tensor) -> None:
    outputs.copy_(_eager_norm(inputs, weight))


def _eager_add(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    residual.add_(x)
    x.copy_(_eager_norm(residual, weight))


def _ours(inputs: Tensor, outputs: Tensor, weight: Tensor) -> None:
    ferrule.rms_norm(inputs, weight, _EPS, weight_offset=1.0, out=outputs)


def _ours_add(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    ferrule.add_rms_norm_(x, residual, weight, _EPS, weight_offset=1.0)


def _case(plan: Plan, adds: bool, rows: int, width: int) -> Case:
    device = plan.device
    copies = copies_for(4 * rows * width)
    pairs = [[torch.randn(rows, width, device=device).bfloat16() for _ in range(2)] for _ in range(copies)]
    weight = (torch.randn(width, device=device) / 8).bfloat16()

    def timed(function: Callable[[Tensor, Tensor, Tensor], object]) -> Callable[[], float]:
        return timer(lambda i: function(pairs[i][0], pairs[i][1], weight), copies, device)

    peers = {}
    if plan.with_peers:
        eager = _eager_add if adds else _eager
        peers["eager"] = timed(eager)
        try:
            torch.compiler.reset()
            peers["torch.compile"] = timed(torch.compile(eager, dynamic=False, fullgraph=True))
        except RuntimeError as error:
            plan.note(f"torch.compile is left out: {str(error).strip().splitlines()[0]}")

    # With the residual, twice the bytes move.
    sources = [torch.randn((1 + adds) * rows, width, device=device).bfloat16() for _ in range(copies)]
    targets = [torch.zeros_like(source) for source in sources]
    ceiling = timer(lambda i: targets[i].copy_(sources[i]), copies, device)
    op = "add_rms_norm_" if adds else "rms_norm"
    return Case(op, f"{rows} x {width}", timed(_ours_add if adds else _ours), ceiling, peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    return [partial(_case, plan, adds, *shape) for adds in (False, True) for shape in plan.shapes or _SHAPES]
