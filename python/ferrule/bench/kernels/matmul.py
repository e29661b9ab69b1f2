"""Quantised matmul, beside a plain read of the weight's bytes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule.bench.kernels.ggml import Ggml, find_ggml
from ferrule.bench.kernels.timing import Case, Plan, Timer, copies_for, timer
from ferrule.bench.kernels.weights import USUAL_TYPES, random_weight, read_timer
from ferrule.runtime.devices import default_dtype
from ferrule.runtime.quant_type import QuantType

_SHAPES = [(4096, 14336)]
_BATCHES = [1, 8, 512]


def _dense_timer(x: Tensor, values: Tensor, out: Tensor) -> Timer:
    copies = [values.clone() for _ in range(copies_for(values.nbytes))]
    return timer(lambda i: torch.mm(x, copies[i].T, out=out), len(copies), x.device)


def _case(plan: Plan, ggml: Ggml | None, qtype: QuantType, rows: int, width: int, batch: int, packs: bool) -> Case:
    device = plan.device
    dtype = default_dtype(device)
    weight = random_weight(qtype, rows, width, device)
    plain = [weight.clone() for _ in range(copies_for(weight.nbytes))]
    weights = [ferrule.pack(copy, qtype) if packs else copy for copy in plain]
    x = torch.randn(batch, width, device=device).to(dtype)
    out = torch.empty(batch, rows, device=device, dtype=dtype)
    ours = timer(lambda i: ferrule.quantized_matmul(x, weights[i], qtype, out=out), len(weights), device)

    peers: dict[str, Timer] = {}
    if ggml is not None:
        peers |= ggml.matmul_timers(x, weight, qtype, len(weights), expected=out)
    if plan.with_peers:
        peers["unquantised"] = _dense_timer(x, ferrule.dequantize(weight, qtype, dtype), torch.empty_like(out))
    op = f"quantized_matmul {qtype.name}" + ("" if packs else " unpacked")
    return Case(op, f"{batch} x {rows} x {width}", ours, read_timer(plain, device), peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    ggml = find_ggml(plan) if plan.with_peers else None
    # On a GPU, packing changes nothing.
    layouts = (True, False) if plan.device.type == "cpu" else (True,)
    return [
        partial(_case, plan, ggml, qtype, *shape, batch, packs)
        for shape in plan.shapes or _SHAPES
        for qtype in plan.types or USUAL_TYPES
        for batch in plan.batches or _BATCHES
        for packs in layouts
    ]
