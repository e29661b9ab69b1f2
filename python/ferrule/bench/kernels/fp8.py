"""The FP8 forms on bf16 inputs, beside a copy of the same bytes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule.bench.kernels.rows import EPS, SHAPES, Workload, gated_norm, gemma_norm, random_weight
from ferrule.bench.kernels.timing import Case, Plan, Timer

_GROUP = 128


def _codes(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def _quantized(x: Tensor, span: int) -> tuple[Tensor, Tensor]:
    spans = x.reshape(-1, span)
    scale = (spans.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    return _codes(spans, scale).view(x.shape), scale.view(-1) if span > x.shape[-1] else scale.view(x.shape[0], -1)


def _static(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    scale = torch.full((1,), 0.01, device=plan.device)
    work = Workload(plan, lambda x: _codes(x, scale), [(rows, width)])
    return work, work.writing(lambda x, out: ferrule.quantize_fp8(x, scale, out=(out, scale)))


def _per_tensor(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    work = Workload(plan, lambda x: _quantized(x, rows * width), [(rows, width)], reads=2 if rows > 1 else 1)
    return work, work.writing(partial(ferrule.quantize_fp8, per="tensor" if rows > 1 else "token"))


def _per_token(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    work = Workload(plan, lambda x: _quantized(x, width), [(rows, width)])
    return work, work.writing(partial(ferrule.quantize_fp8, per="token"))


def _group_size(width: int) -> int:
    return _GROUP if width % _GROUP == 0 else width


def _per_group(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    work = Workload(plan, lambda x: _quantized(x, _group_size(width)), [(rows, width)])
    return work, work.writing(partial(ferrule.quantize_fp8, per="group", group_size=_group_size(width)))


def _norm(plan: Plan, rows: int, width: int, by_group: bool = False) -> tuple[Workload, Timer]:
    weight = random_weight(plan, width)
    span = _group_size(width) if by_group else width
    work = Workload(plan, lambda x: _quantized(gemma_norm(x, weight), span), [(rows, width)])
    return work, work.writing(
        partial(ferrule.rms_norm_fp8, weight=weight, eps=EPS, weight_offset=1.0, per="group", group_size=span)
    )


def _gated(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    weight = random_weight(plan, width)
    work = Workload(plan, lambda x, gate: _quantized(gated_norm(x, gate, weight), width), [(rows, width)] * 2)
    return work, work.writing(lambda x, gate, out: ferrule.rms_norm_fp8(x, weight, EPS, gate=gate, out=out))


def _add(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    weight = random_weight(plan, width)

    def formula(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        return *_quantized(gemma_norm(total, weight), width), total

    work = Workload(plan, formula, [(rows, width)] * 2)
    op = partial(ferrule.add_rms_norm_fp8_, weight=weight, eps=EPS, weight_offset=1.0)
    return work, work.writing(lambda x, residual, out: op(x, residual, out=out[:2]))


def _concat(plan: Plan, rows: int, width: int) -> tuple[Workload, Timer]:
    scale = torch.full((1,), 0.01, device=plan.device)
    shapes = [(rows, width - width // 8), (rows, width // 8)]
    work = Workload(plan, lambda *parts: _codes(torch.cat(parts, -1), scale), shapes)
    return work, work.writing(partial(ferrule.concat_quantize_fp8, scale=scale))


_FORMS: dict[str, Callable[[Plan, int, int], tuple[Workload, Timer]]] = {
    "quantize_fp8, given scale": _static,
    "quantize_fp8, per tensor": _per_tensor,
    "quantize_fp8, per token": _per_token,
    "quantize_fp8, per group": _per_group,
    "rms_norm_fp8, per token": _norm,
    "rms_norm_fp8, per group": partial(_norm, by_group=True),
    "rms_norm_fp8, gated": _gated,
    "add_rms_norm_fp8_": _add,
    "concat_quantize_fp8": _concat,
}


def _case(plan: Plan, form: str, rows: int, width: int) -> Case:
    work, ours = _FORMS[form](plan, rows, width)
    return Case(form, f"{rows} x {width}", ours, work.ceiling(), work.peers())


def cases(plan: Plan) -> list[Callable[[], Case]]:
    return [partial(_case, plan, form, *shape) for form in _FORMS for shape in plan.shapes or SHAPES]
