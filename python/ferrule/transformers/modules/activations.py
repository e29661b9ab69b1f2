"""Activations, alone or as the gate of a gated linear unit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ferrule.ops import elementwise
from ferrule.ops._inference import needs_grad
from ferrule.transformers.modules.replacement import Replacement, form_of, is_watched, suits_kernels
from ferrule.transformers.recognise.probe import Probe, on_clean_thread, require
from ferrule.transformers.recognise.structure import is_patched, is_stateless, outline_of

FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
    "tanh": torch.tanh,
}
ACTIVATION_OPS = frozenset({"silu", "sigmoid", "gelu", "relu", "tanh", "erf", "pow", "mul", "div", "add"})


def agree_everywhere(got: Tensor, expected: Tensor) -> bool:
    """Tight enough to tell GELU from its approximations."""
    return got.shape == expected.shape and torch.allclose(got, expected, rtol=1e-5, atol=1e-5)


class _Form(NamedTuple):
    kind: Any
    in_place: bool


def _examine(function: Callable[[Tensor], Tensor], probe: Probe) -> _Form:
    sizes = torch.cat([torch.linspace(0, 8, 40), torch.logspace(-3, 9, 26)])
    x = torch.cat([sizes, -sizes]).view(2, 3, -1)
    given = x.clone()
    got = probe.run(ACTIVATION_OPS, function, given)
    kind = next(kind for kind, formula in FORMULAS.items() if agree_everywhere(got, formula(x)))
    require(function(x[0].bfloat16()).dtype == torch.bfloat16)
    return _Form(kind, not torch.equal(given, x))


class Activation(Replacement[_Form]):
    outline = staticmethod(outline_of)

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return not (module._parameters or module._buffers) and is_stateless(module)

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(not is_patched(original_class))
        return _examine(probe.twin(module, original_class).forward, probe)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        form = self.form
        # The caller of an in-place activation may go on with its input.
        if form is not None and not form.in_place and len(arguments) == 1 and not named:
            x = arguments[0]
            if isinstance(x, Tensor) and x.dim() > 0 and suits_kernels(x) and not needs_grad(x):
                return elementwise.activation(x, form.kind)
        return self.original_forward(*arguments, **named)


@functools.lru_cache(maxsize=64)
def _form_of_function(function: Callable[[Tensor], Tensor]) -> _Form | None:
    try:
        return on_clean_thread(lambda: _examine(function, Probe()))
    except Exception:  # Unknown code may fail in any way on a probe's input.
        return None


def activation_kind(activation: Any) -> str | None:
    """Which of `ferrule.activation`'s kinds a module or function computes. None also if it has to be called."""
    form: _Form | None
    if isinstance(activation, nn.Module) and is_watched(activation):
        return None
    if isinstance(activation, Activation):
        form = activation.form
    elif torch.compiler.is_compiling():
        return None
    elif isinstance(activation, nn.Module):
        form = form_of(Activation, activation)
    else:
        # Another function may read state that changes after the probe.
        home = getattr(activation, "__module__", None) or ""
        is_fixed = home.partition(".")[0] in ("torch", "transformers") and not hasattr(activation, "__func__")
        form = _form_of_function(activation) if is_fixed else None
    return None if form is None else form.kind


def glu(activation: Any, gate: Tensor, up: Tensor) -> Tensor:
    """`activation(gate) * up`"""
    kind: Any = activation_kind(activation)
    if kind is None or gate.dtype != up.dtype or not suits_kernels(gate):
        return activation(gate) * up
    return elementwise.glu(gate, up, kind)
