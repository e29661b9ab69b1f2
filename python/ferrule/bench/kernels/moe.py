"""Mixture-of-experts matmuls, beside a plain read of the chosen experts' bytes."""

from collections.abc import Callable
from functools import partial

import torch

import ferrule
from ferrule.bench.kernels.ggml import Ggml, find_ggml
from ferrule.bench.kernels.timing import Case, Plan, timer
from ferrule.bench.kernels.weights import USUAL_TYPES, random_weight, read_timer
from ferrule.runtime.devices import default_dtype
from ferrule.runtime.quant_type import QuantType

_EXPERTS = 256
_CHOSEN = 8
_SHAPES = [(512, 2048)]
_BATCHES = [1, 32, 4096]
# Calls take turns among this many routings and two copies of the experts, so that few tokens find none in a cache.
_ROUTINGS = 60


def _case(plan: Plan, ggml: Ggml | None, qtype: QuantType, rows: int, width: int, batch: int) -> Case:
    device = plan.device
    dtype = default_dtype(device)
    weight = random_weight(qtype, _EXPERTS * rows, width, device).view(_EXPERTS, rows, -1)
    weights = [ferrule.pack(weight, qtype) for _ in range(2)]
    count = _ROUTINGS if batch * _CHOSEN < 2 * _EXPERTS else 2
    routings = [torch.rand(batch, _EXPERTS, device=device).topk(_CHOSEN).indices.int() for _ in range(count)]
    x = torch.randn(batch, width, device=device).to(dtype)
    out = torch.empty(batch, _CHOSEN, rows, device=device, dtype=dtype)
    expected = ferrule.quantized_moe(x, weight, qtype, routings[0])
    ours = timer(lambda i: ferrule.quantized_moe(x, weights[i % 2], qtype, routings[i], out=out), count, device)
    peers = {} if ggml is None else ggml.matmul_timers(x, weight, qtype, 2, expected, routings)

    used = len(routings[0].unique())
    parts = [part for copy in (weight, weight.clone()) for part in copy.split(used) if len(part) == used]
    aligned = [part if part.data_ptr() % 16 == 0 else part.clone() for part in parts]
    return Case(f"quantized_moe {qtype.name}", f"{batch} x {rows} x {width}", ours, read_timer(aligned, device), peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    ggml = find_ggml(plan) if plan.with_peers else None
    return [
        partial(_case, plan, ggml, qtype, *shape, batch)
        for shape in plan.shapes or _SHAPES
        for qtype in plan.types or USUAL_TYPES
        for batch in plan.batches or _BATCHES
    ]
