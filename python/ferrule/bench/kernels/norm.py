"""Gemma's norm, plain and with the residual, and the gated norm, in bf16, beside a copy of the same bytes."""

import contextlib
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule.bench.kernels.rows import EPS, SHAPES, Workload, gated_norm, gemma_norm, random_weight
from ferrule.bench.kernels.timing import Case, Plan, Timer


def _fla(work: Workload, module: str, call: Callable[..., object]) -> dict[str, Timer]:
    """`call` takes that module of fla, and then the inputs."""
    if not work.plan.with_peers or work.plan.device.type == "cpu":
        return {}
    for package in ("fla.modules.norm", "fla.modules"):  # It moved in release 0.6.
        with contextlib.suppress(ImportError):
            return {"fla": work.returning(partial(call, importlib.import_module(f"{package}.{module}")))}
    work.plan.note("fla is left out: install fla-core")
    return {}


def _plain(plan: Plan, rows: int, width: int) -> Case:
    weight = random_weight(plan, width)
    gain = 1 + weight
    work = Workload(plan, lambda x: gemma_norm(x, weight), [(rows, width)])
    peers = work.peers() | _fla(work, "layernorm", lambda fla, x: fla.rms_norm(x, gain, None, eps=EPS))
    if plan.with_peers:
        peers["F.rms_norm"] = work.returning(lambda x: torch.nn.functional.rms_norm(x, (width,), gain, EPS))
    ours = work.writing(lambda x, out: ferrule.rms_norm(x, weight, EPS, weight_offset=1.0, out=out))
    return Case("rms_norm", f"{rows} x {width}", ours, work.ceiling(), peers)


def _add(plan: Plan, in_place: bool, rows: int, width: int) -> Case:
    weight = random_weight(plan, width)
    gain = 1 + weight

    def formula(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return gemma_norm(total, weight), total

    def with_fla(fla: Any, x: Tensor, residual: Tensor) -> object:
        return fla.rms_norm(x, gain, None, residual=residual, eps=EPS, prenorm=True)

    work = Workload(plan, formula, [(rows, width)] * 2)
    peers = work.peers() | _fla(work, "layernorm", with_fla)
    if in_place:
        ours = work.returning(lambda x, residual: ferrule.add_rms_norm_(x, residual, weight, EPS, weight_offset=1.0))
    else:
        ours = work.writing(
            lambda x, residual, out: ferrule.add_rms_norm(x, residual, weight, EPS, weight_offset=1.0, out=out)
        )
    return Case("add_rms_norm_" if in_place else "add_rms_norm", f"{rows} x {width}", ours, work.ceiling(), peers)


def _gated(plan: Plan, rows: int, width: int) -> Case:
    weight = random_weight(plan, width)
    work = Workload(plan, lambda x, gate: gated_norm(x, gate, weight), [(rows, width)] * 2)
    peers = work.peers() | _fla(
        work, "fused_norm_gate", lambda fla, x, gate: fla.rms_norm_gated(x, gate, weight, None, eps=EPS)
    )
    ours = work.writing(lambda x, gate, out: ferrule.gated_rms_norm(x, gate, weight, EPS, route="fused", out=out))
    return Case("gated_rms_norm", f"{rows} x {width}", ours, work.ceiling(), peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    makers = [partial(_plain, plan), partial(_add, plan, False), partial(_add, plan, True), partial(_gated, plan)]
    return [partial(make, *shape) for make in makers for shape in plan.shapes or SHAPES]
