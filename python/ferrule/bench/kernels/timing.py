"""How a case is timed. docs/benchmarks.md gives the reasons."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from ferrule.runtime.backends import batch_invariant
from ferrule.runtime.quant_type import QuantType

Timer = Callable[[], float]
"""Runs one round, and returns the seconds that a call took."""

_ROTATION_BYTES = 300 << 20  # Several times the largest cache.
_MAX_COPIES = 64
_ROUND_SECONDS = 0.03
_GRAPH_CALLS = 60


@dataclass
class Plan:
    """What the user asked for. An empty list stands for the family's usual values."""

    device: torch.device
    shapes: list[tuple[int, int]]
    types: list[QuantType]
    batches: list[int]
    with_peers: bool
    ggml_folder: str | None
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class Case:
    op: str
    shape: str
    ours: Timer
    ceiling: Timer
    peers: dict[str, Timer]


@dataclass
class Result:
    op: str
    shape: str
    seconds: float
    ceiling_seconds: float
    peer_seconds: dict[str, float]

    @property
    def share_of_ceiling(self) -> float:
        return self.ceiling_seconds / self.seconds

    @property
    def ratio(self) -> float | None:
        """Above 1, Ferrule is faster than every peer."""
        return min(self.peer_seconds.values()) / self.seconds if self.peer_seconds else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"share_of_ceiling": self.share_of_ceiling, "ratio": self.ratio}


def copies_for(size: int) -> int:
    """How many copies of a buffer to rotate through, so that each call finds it in memory and not in a cache."""
    return min(_ROTATION_BYTES // size + 1, _MAX_COPIES)


def _graph_timer(call: Callable[[int], object], copies: int, device: torch.device) -> Timer:
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for index in range(_GRAPH_CALLS):
                call(index % copies)

    def run_round(keep_alive: object = call) -> float:
        with torch.cuda.device(device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # Keeps the GPU busy while the timed replay is submitted.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1e3 / _GRAPH_CALLS

    return run_round


def wall_timer(call: Callable[[int], object], copies: int, wait: Callable[[], None] = lambda: None) -> Timer:
    next_index = 0

    def run_round() -> float:
        nonlocal next_index
        calls = 0
        start = time.perf_counter()
        while time.perf_counter() - start < _ROUND_SECONDS:
            call(next_index % copies)
            next_index += 1
            calls += 1
        wait()
        return (time.perf_counter() - start) / calls

    return run_round


def timer(call: Callable[[int], object], copies: int, device: torch.device) -> Timer:
    """`call(i)` runs the op on copy i of its buffers."""
    call(0)
    if device.type == "cuda":
        return _graph_timer(call, copies, device)
    return wall_timer(call, copies, accelerator_wait(device))


def accelerator_wait(device: torch.device) -> Callable[[], None]:
    return (lambda: None) if device.type == "cpu" else (lambda: torch.accelerator.synchronize(device))


def batch_invariant_case(make_case: Callable[[], Case]) -> Case:
    """Its peer is the same op by default. A GPU's kernels are chosen as the case is made, and a CPU's as it runs."""
    with batch_invariant():
        case = make_case()

    def run_round() -> float:
        with batch_invariant():
            return case.ours()

    return replace(case, ours=run_round, peers={"default": make_case().ours})


def measure(case: Case, rounds: int, device: torch.device) -> Result:
    timers = [case.ours, case.ceiling, *case.peers.values()]
    # Taking turns spreads a noisy neighbour over all of them. The first round warms up.
    times = [[run_round() for run_round in timers] for _ in range(rounds + 1)][1:]
    summarise: Callable[[Any], float] = min if device.type == "cpu" else statistics.median
    ours, ceiling, *peers = (summarise(column) for column in zip(*times, strict=True))
    return Result(case.op, case.shape, ours, ceiling, dict(zip(case.peers, peers, strict=True)))
