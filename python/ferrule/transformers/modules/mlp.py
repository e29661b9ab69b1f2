"""Gated MLPs, with the activation and the multiplication in one kernel."""

import functools
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule.ops import elementwise
from ferrule.transformers.modules.activations import ACTIVATION_OPS, FORMULAS, activation_kind, agree_everywhere, glu
from ferrule.transformers.modules.projections import Projecting, apply_linear, project
from ferrule.transformers.modules.replacement import Replacement, is_watched, suits_kernels
from ferrule.transformers.recognise.probe import Probe, require, widths_of
from ferrule.transformers.recognise.structure import is_patched, numbers_of, outline_of
from ferrule.transformers.recognise.trials import AnyDtypeBox, holds

# Where gate and up lie in the result of a joined projection.
_JOININGS = ("gate first", "up first", "interleaved")


class _Form(NamedTuple):
    inputs: tuple[str, ...]
    """The gate's and the up projection, or the one that gives both."""
    joining: str | None
    down: str
    activation: str | None
    """The child that is the activation."""
    kind: Any = None
    """The activation, if the MLP's own code computes it."""
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    dropouts: tuple[str, ...] = ()
    nones: int | None = None
    """How many follow the result in a tuple. None if the result is no tuple."""
    ranks: tuple[int, ...] = ()


def _gate_and_up(parts: Sequence[Tensor], joining: str | None) -> Sequence[Tensor]:
    if joining is None:
        return parts
    if joining == "interleaved":
        return parts[0][..., ::2], parts[0][..., 1::2]
    first, second = parts[0].chunk(2, -1)
    return (first, second) if joining == "gate first" else (second, first)


class _Elementwise(nn.Module):
    """Takes the place of an activation, or of a dropout that is idle."""

    def __init__(self, probe: Probe, is_idle: bool) -> None:
        super().__init__()
        self._probe, self.is_idle, self.calls = probe, is_idle, 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x if self.is_idle else self._probe.unchecked(lambda: x + x.sin())


class _CountedOps(list[str]):
    """The allowed ops. It counts the clamps, since one that no value reaches would not show in the result."""

    clamps = 0

    def __contains__(self, name: object) -> bool:
        is_clamp = name in ("clamp", "clamp_max", "clamp_min")
        self.clamps += is_clamp
        return is_clamp or super().__contains__(name)


def _formula(form: _Form, children: dict[str, Any], gate: Tensor, up: Tensor) -> Tensor:
    if form.limit is not None:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    if form.activation is not None:
        activated = children[form.activation](gate)
    else:
        activated = FORMULAS[form.kind](gate) if form.alpha == 1 else gate * torch.sigmoid(form.alpha * gate)
    return activated * (up + form.up_offset)


def _variants(base: _Form, numbers: list[Any], is_clamped: bool) -> Iterator[_Form]:
    layouts: list[dict[str, Any]] = [{"joining": each} for each in _JOININGS]
    if len(base.inputs) == 2:
        layouts = [{}, {"inputs": base.inputs[::-1]}]
    kinds: list[dict[str, Any]] = [{}]
    if base.activation is None:
        kinds = [{"kind": each} for each in FORMULAS]
        kinds += [{"kind": "silu", "alpha": each} for each in numbers if type(each) is float]
    limits = [float(each) for each in numbers if each > 0] if is_clamped else [None]
    for offset, limit, kind, layout in product((0.0, 1.0), limits, kinds, layouts):
        yield base._replace(limit=limit, up_offset=offset, **kind, **layout)


class FusedMlp(Replacement[_Form], Projecting):
    outline = staticmethod(outline_of)

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        children = module._modules.values()
        if module._parameters or not 2 <= len(children) <= 6:
            return False
        others = [each for each in children if each is not None and widths_of(each) is None]
        return len(children) - len(others) >= 2 and not any(each._parameters or each._modules for each in others)

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(not is_patched(original_class))
        present = {name: each for name, each in module._modules.items() if each is not None}
        widths = {name: sizes for name, each in present.items() if (sizes := widths_of(each))}
        boxes = {name: AnyDtypeBox(probe, *sizes) for name, sizes in widths.items()}
        others = {n: _Elementwise(probe, type(each) is nn.Dropout) for n, each in present.items() if n not in boxes}
        children: dict[str, Any] = boxes | others
        twin = probe.twin(module, original_class, module._modules | children)
        numbers = numbers_of(module, original_class)

        def run(x: Tensor) -> tuple[Any, int]:
            for box in boxes.values():
                box.inputs.clear()
            for other in others.values():
                other.calls = 0
            ops = _CountedOps(ACTIVATION_OPS)
            return probe.run(ops, twin.forward, x), ops.clamps

        hidden = next(a for a, b in widths.values() if holds(functools.partial(run, probe.random(1, 1, a))))
        x = probe.random(2, 2, hidden)
        result, clamps = run(x.clone())
        require(clamps in (0, 2) and all(len(box.inputs) <= 1 for box in boxes.values()))
        inputs = tuple(name for name, box in boxes.items() if box.inputs and torch.equal(box.inputs[0], x))
        (down,) = (name for name, box in boxes.items() if box.inputs and name not in inputs)
        activations = [name for name, each in others.items() if not each.is_idle for _ in range(each.calls)]
        require(len(inputs) in (1, 2) and len(activations) <= 1)
        dropouts = tuple(name for name, each in others.items() if each.is_idle and each.calls)
        nones = len(result) - 1 if type(result) is tuple else None
        base = _Form(inputs, None, down, next(iter(activations), None), dropouts=dropouts, nones=nones)

        def confirmed(forms: Any, x: Tensor) -> _Form | None:
            result, _ = run(x.clone())
            if nones is not None:
                require(all(each is None for each in result[1:]))
                result = result[0]
            inner = boxes[down].inputs[0]
            require(result.shape[:-1] == x.shape[:-1] and torch.equal(result, boxes[down](inner).view_as(result)))
            parts = {name: boxes[name](x) for name in inputs}
            for form in forms:
                gate, up = _gate_and_up([parts[name] for name in form.inputs], form.joining)
                is_reached = form.limit is None or min(gate.max(), up.max(), -up.min()) > form.limit
                if is_reached and agree_everywhere(inner, _formula(form, children, gate, up)):
                    return form
            return None

        if clamps:
            for name in inputs:
                boxes[name] = AnyDtypeBox(probe, *widths[name], scale=max(n for n in numbers if 0 < n <= 100))
                twin._modules[name] = boxes[name]
        form = confirmed(_variants(base, numbers, clamps > 0), x)
        if form is None:
            return None
        ranks = [3] + [y.dim() for y in (x[0], x[None]) if holds(functools.partial(confirmed, [form], y))]
        result, _ = run(x[:1, :1].bfloat16())
        seen = [result if nones is None else result[0], *(each for box in boxes.values() for each in box.inputs)]
        require(all(each.dtype == torch.bfloat16 for each in seen))
        return form._replace(ranks=tuple(ranks))

    @property
    def projection_names(self) -> Sequence[str]:
        form = self.form
        return () if form is None else form.inputs

    def _serves(self, form: _Form, x: Any) -> bool:
        for name in form.dropouts:
            dropout: Any = self._modules[name]
            if is_watched(dropout) or (dropout.training and dropout.p > 0):
                return False
        return isinstance(x, Tensor) and x.dim() in form.ranks and suits_kernels(x)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        form = self.form
        if form is None or len(arguments) != 1 or named or not self._serves(form, arguments[0]):
            return self.original_forward(*arguments, **named)
        activation = None if form.activation is None else self._modules[form.activation]
        is_plain = activation is not None and form.limit is None and form.up_offset == 0
        kind: Any = form.kind if activation is None or is_plain else activation_kind(activation)
        if kind is None and not is_plain:
            return self.original_forward(*arguments)
        gate, up = _gate_and_up(project(self, form.inputs, arguments[0]), form.joining)
        if is_plain:
            inner = glu(activation, gate, up)
        else:
            inner = elementwise.glu(gate, up, kind, alpha=form.alpha, limit=form.limit, up_offset=form.up_offset)
        result = apply_linear(self._modules[form.down], inner)
        return result if form.nones is None else (result, *[None] * form.nones)
