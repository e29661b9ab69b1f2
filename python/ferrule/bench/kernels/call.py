"""The host's time for one eager call with a new result. Its ceiling is `empty_like` and a copy, from Python."""

from collections.abc import Callable
from functools import partial

import torch

import ferrule
from ferrule.bench.kernels.rows import EPS, random_weight
from ferrule.bench.kernels.timing import Case, Plan, accelerator_wait, wall_timer

_SHAPE = (1, 4096)


def _case(plan: Plan, op: str) -> Case:
    x, other = (torch.randn(_SHAPE, device=plan.device).bfloat16() for _ in range(2))
    weight = random_weight(plan, _SHAPE[1])
    calls: dict[str, Callable[[int], object]] = {
        "rms_norm": lambda _: ferrule.rms_norm(x, weight, EPS),
        "add_rms_norm_": lambda _: ferrule.add_rms_norm_(x, other, weight, EPS),
        "gated_rms_norm": lambda _: ferrule.gated_rms_norm(x, other, weight, EPS),
        "rms_norm_fp8": lambda _: ferrule.rms_norm_fp8(x, weight, EPS),
    }
    timed = partial(wall_timer, copies=1, wait=accelerator_wait(plan.device))
    peers = {"F.rms_norm": timed(lambda _: torch.nn.functional.rms_norm(x, _SHAPE[1:], weight, EPS))}
    ceiling = timed(lambda _: torch.empty_like(x).copy_(x))
    return Case(f"{op}, eager", "1 x 4096", timed(calls[op]), ceiling, peers if plan.with_peers else {})


def cases(plan: Plan) -> list[Callable[[], Case]]:
    return [partial(_case, plan, op) for op in ("rms_norm", "add_rms_norm_", "gated_rms_norm", "rms_norm_fp8")]
