"""What a table of experts computes between its two products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ferrule.ops import elementwise
from ferrule.transformers.modules.activations import glu
from ferrule.transformers.recognise.code import Binding, all_hold
from ferrule.transformers.recognise.probe import BlackBox, Probe, agree, on_clean_thread


@dataclass(frozen=True)
class Gate:
    """`act_fn(gate) * up`, or a clamped SwiGLU if it has a limit."""

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


class _Finding:
    """A copy or a pickle of it is empty, so the probe runs again."""

    gate: Gate | None = None
    bindings: tuple[Binding, ...] = (({}, "", True),)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Finding, ()


def is_concatenated(module: Any) -> bool:
    """The gate's rows come before the up projection's. Otherwise they take turns."""
    return getattr(module, "is_concatenated", True)


def halves(module: Any, both: Tensor, dim: int = -1) -> tuple[Tensor, ...]:
    return both.chunk(2, dim) if is_concatenated(module) else both.unflatten(dim, (-1, 2)).unbind(dim)


def _numbers(module: Any, word: str) -> list[float]:
    return [float(value) for name, value in vars(module).items() if word in name and type(value) in (int, float)]


def _plain_gate(module: Any, probe: Probe) -> Gate | None:
    activation = BlackBox(probe, 16)
    twin = _twin(module, probe, activation)
    both = probe.random(4, 32)
    gate, up = halves(module, both)
    return Gate() if agree(probe.run({"mul"}, twin._apply_gate, both), activation(gate) * up) else None


def _clamped_gate(module: Any, probe: Probe) -> Gate | None:
    twin = _twin(module, probe, module._modules.get("act_fn"))
    for limit in _numbers(module, "limit"):
        both = probe.random(6, 256) * torch.tensor([0.1, 1, limit / 2, limit, 4 * limit, 1e4])[:, None]
        got = probe.run({"add", "clamp", "mul", "sigmoid", "silu"}, twin._apply_gate, both.clone())
        gate, up = halves(module, both)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        for each in (
            Gate(limit, alpha, offset) for alpha in (1.0, *_numbers(module, "alpha")) for offset in (0.0, 1.0)
        ):
            if agree(got, gate * torch.sigmoid(gate * each.alpha) * (up + each.up_offset)):
                return each
    return None


def _twin(module: Any, probe: Probe, activation: Any) -> Any:
    unread = {name: torch.empty(0) for name in module._parameters}
    return probe.twin(module, type(module), {"act_fn": activation}, **unread)


def _find_gate(module: Any) -> Gate | None:
    for find in (_plain_gate, _clamped_gate):
        try:
            if "_apply_gate" not in vars(module) and (gate := find(module, Probe())) is not None:
                return gate
        except Exception:  # Unknown code may fail in any way on a probe's input.
            continue
    return None


def gate_of(module: Any) -> Gate | None:
    """None if only the module's own `_apply_gate` computes it. The probe runs again when what it saw has changed."""
    if not hasattr(type(module), "_apply_gate"):
        return Gate()
    finding = vars(module).get("_gate_finding")
    if torch.compiler.is_compiling():
        return None if finding is None else finding.gate
    if finding is None or not all_hold(finding.bindings):
        finding = vars(module)["_gate_finding"] = _Finding()
        finding.gate = on_clean_thread(lambda: _find_gate(module))
        settings = [name for name, value in vars(module).items() if value is None or type(value) in (int, float)]
        watched = [(vars(module), name) for name in (*settings, "_apply_gate")] + [(module._modules, "act_fn")]
        watched += [(vars(kind), "_apply_gate") for kind in type(module).__mro__[:-2]]
        finding.bindings = tuple((namespace, name, namespace.get(name)) for namespace, name in watched)
    return finding.gate


def apply_gate(module: Any, gate: Tensor, up: Tensor) -> Tensor:
    form = gate_of(module)
    if form is None:
        both = torch.cat([gate, up], -1) if is_concatenated(module) else torch.stack([gate, up], -1).flatten(-2)
        return module._apply_gate(both.flatten(0, -2)).view(up.shape)
    if form.limit is None:
        return glu(module.act_fn, gate, up)
    return elementwise.glu(gate, up, "silu", alpha=form.alpha, limit=form.limit, up_offset=form.up_offset)
