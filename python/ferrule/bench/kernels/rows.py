"""What the benchmarks of the row-wise ops share: rotating buffers, the copy ceiling, and peers in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.bench.kernels.timing import Plan, Timer, copies_for, timer

SHAPES = [(1, 4096), (64, 4096), (8192, 2048), (8192, 4096), (8192, 5120), (138144, 128), (131072, 256)]
EPS = 1e-6

Formula = Callable[..., Tensor | tuple[Tensor, ...]]


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


class Workload:
    """An op's formula in PyTorch, with random bf16 inputs of the given shapes and outputs to match."""

    def __init__(self, plan: Plan, formula: Formula, shapes: Sequence[tuple[int, ...]], reads: int = 1) -> None:
        """The op must read its inputs `reads` times."""
        self.plan = plan
        self.formula = formula
        first = self._random(shapes)
        results = _as_tuple(formula(*first))
        self.bytes = reads * sum(x.nbytes for x in first) + sum(y.nbytes for y in results)
        self.copies = copies_for(self.bytes)
        self.inputs = [first, *(self._random(shapes) for _ in range(1, self.copies))]
        self.outputs = [tuple(y.clone() for y in results) for _ in range(self.copies)]

    def _random(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        return [torch.randn(shape, device=self.plan.device, dtype=torch.bfloat16) for shape in shapes]

    def writing(self, op: Callable[..., object]) -> Timer:
        """Times `op(*inputs, out=...)`."""
        outs = [out if len(out) > 1 else out[0] for out in self.outputs]
        return timer(lambda i: op(*self.inputs[i], out=outs[i]), self.copies, self.plan.device)

    def returning(self, op: Callable[..., object]) -> Timer:
        """Times `op(*inputs)`. Its results are kept for a while, so that they rotate through memory too."""
        kept: list[object] = [None] * self.copies
        return timer(lambda i: kept.__setitem__(i, op(*self.inputs[i])), self.copies, self.plan.device)

    def ceiling(self) -> Timer:
        return copy_timer(self.plan, self.bytes)

    def peers(self) -> dict[str, Timer]:
        """The formula, eager and compiled. A GPU does best with new results; a CPU would count their page faults."""
        if not self.plan.with_peers:
            return {}

        def into(*inputs: Tensor, out: Any) -> None:
            for target, result in zip(_as_tuple(out), _as_tuple(self.formula(*inputs)), strict=True):
                target.copy_(result)

        function: Callable[..., object] = into if self.plan.device.type == "cpu" else self.formula
        timed = self.writing if function is into else self.returning
        peers = {"eager": timed(function)}
        try:
            torch.compiler.reset()
            peers["torch.compile"] = timed(torch.compile(function, dynamic=False, fullgraph=True))
        except RuntimeError as error:
            self.plan.note(f"torch.compile is left out: {str(error).strip().splitlines()[0]}")
        return peers


def copy_timer(plan: Plan, moved: int) -> Timer:
    """Reads half of that many bytes, and writes the other half."""
    count = moved // 4
    if count > 1 << 22:  # CUDA copies a large odd size more slowly.
        count -= count % (1 << 15)
    sources = [torch.randn(count, device=plan.device, dtype=torch.bfloat16) for _ in range(copies_for(moved))]
    targets = [torch.zeros_like(source) for source in sources]
    return timer(lambda i: targets[i].copy_(sources[i]), len(sources), plan.device)


def random_weight(plan: Plan, width: int) -> Tensor:
    return (torch.randn(width, device=plan.device) / 8).bfloat16()


def scaled_to_unit_rms(x: Tensor) -> Tensor:
    values = x.float()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + EPS)


def gemma_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (scaled_to_unit_rms(x) * (1 + weight.float())).to(x.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (scaled_to_unit_rms(x) * weight.float() * torch.nn.functional.silu(gate.float())).to(x.dtype)
