"""The gated norm's fused route beside its split one, over row counts."""

from collections.abc import Callable
from functools import partial

import ferrule
from ferrule.bench.kernels.rows import EPS, Workload, gated_norm, random_weight
from ferrule.bench.kernels.timing import Case, Plan

_SHAPES = [(rows, 128) for rows in (1, 64, 256, 1024, 4096, 16384, 138144)]


def _case(plan: Plan, rows: int, width: int) -> Case:
    weight = random_weight(plan, width)
    work = Workload(plan, lambda x, gate: gated_norm(x, gate, weight), [(rows, width)] * 2)
    op = partial(ferrule.gated_rms_norm, weight=weight, eps=EPS)
    fused, split = work.writing(partial(op, route="fused")), work.writing(partial(op, route="split"))
    return Case("gated_rms_norm, fused", f"{rows} x {width}", fused, work.ceiling(), {"split": split})


def cases(plan: Plan) -> list[Callable[[], Case]]:
    return [partial(_case, plan, *shape) for shape in plan.shapes or _SHAPES]
