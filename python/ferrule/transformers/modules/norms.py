"""RMSNorm, LayerNorm and the gated RMSNorm."""

import functools
import math
from itertools import permutations, product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ferrule.ops import norm
from ferrule.ops._inference import needs_grad
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.modules.replacement import Replacement, suits_kernels
from ferrule.transformers.recognise.code import code_of
from ferrule.transformers.recognise.probe import Probe, agree, require
from ferrule.transformers.recognise.structure import is_patched, is_stateless, numbers_of, outline_of, settings_of
from ferrule.transformers.recognise.trials import holds

_OPS = frozenset(
    {"add", "sub", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal", "mean", "sum", "var", "linalg_vector_norm"}
    | {"native_layer_norm", "_fused_rms_norm", "silu", "sigmoid"}
)
_GATES: dict[str, Any] = {"silu": functional.silu, "sigmoid": torch.sigmoid}
_SHAPES = ((2, 3), (6,), (1, 2, 3), (2, 1, 3, 1))
_TINY = 1e-9


class _Form(NamedTuple):
    eps: float
    eps_name: str | None
    width: int | None
    """None if any will do."""
    weight: str | None = None
    bias: str | None = None
    weight_offset: float = 0.0
    activation: Any = None
    norm_before_gate: bool = True
    group_size: int | None = None
    ranks: tuple[int, ...] = ()
    dtypes: tuple[tuple[torch.dtype, torch.dtype | None], ...] = ()
    """Those of input and weight with which the original's result has the input's dtype, as the op's has."""
    takes_narrow_gate: bool = False
    """An fp32 input may come with a gate of 16 bits, as in Mamba 2."""
    absent: tuple[str, ...] = ()
    """The parameters that are None."""


def _parameter(module: nn.Module, name: str | None) -> Any:
    return None if name is None else getattr(module, name)


def _formula(form: _Form, twin: nn.Module, is_centred: bool, x: Tensor, gate: Tensor | None = None) -> Tensor:
    factor = 1 if gate is None else _GATES[form.activation](gate)
    x = x if form.norm_before_gate else x * factor
    rows = x.unflatten(-1, (-1, form.group_size or x.shape[-1]))
    rows = rows - rows.mean(-1, keepdim=True) if is_centred else rows
    x = (rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + form.eps)).flatten(-2)
    x = x if form.weight is None else x * (_parameter(twin, form.weight) + form.weight_offset)
    x = x if form.bias is None else x + _parameter(twin, form.bias)
    return x * factor if form.norm_before_gate else x


def _eps_of_code(module: nn.Module, kind: type, probe: Probe, width: int, is_gated: bool) -> float:
    """Rows of ±t come out as `t / sqrt(t² + eps)`, times a constant."""
    signs = torch.ones(width).index_fill(0, torch.arange(0, width, 2), -1)
    x = torch.tensor([[[1e4], [_TINY]]]) * signs
    # SiLU is 1 here, so a gate before the norm leaves the rows as they are.
    gate = [torch.full_like(x, 1.2784645)] if is_gated else []
    names = [name for name, each in module._parameters.items() if each is not None]
    # With the bias at 0 and the weight at 1, whichever is which.
    for ones in names or [""]:
        twin = probe.twin(module, kind, None, **{name: torch.full((width,), float(name == ones)) for name in names})
        large, tiny = probe.run(_OPS, twin.forward, x.clone(), *gate)[0].norm(dim=-1).tolist()
        if tiny < large / 100:
            return _TINY**2 * ((large / tiny) ** 2 - 1)
    return 0.0


def _group_sizes(base: _Form, numbers: list[Any]) -> list[int | None]:
    width = base.width or 1
    divisors = [each for each in numbers if type(each) is int and 1 < each < width and width % each == 0]
    return [None, *divisors, *(width // each for each in divisors)]


class _Norm(Replacement[_Form]):
    outline = staticmethod(outline_of)
    _is_centred = False
    _is_gated = False

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        if module._modules or len(module._parameters) > 2:
            return False
        shapes = [each.shape for each in module._parameters.values() if each is not None]
        is_vectors = len(set(shapes)) <= 1 and all(len(each) == 1 for each in shapes)
        return is_vectors and len(shapes) <= 1 + cls._is_centred and is_stateless(module)

    @classmethod
    def _variants(cls, base: _Form, names: list[str], numbers: list[Any]) -> list[_Form]:
        roles = [(*each, None, None)[:2] for each in permutations(names)]
        offsets = (0.0, 1.0) if names else (0.0,)
        sizes = [None] if cls._is_centred else _group_sizes(base, numbers)
        return [
            base._replace(weight=weight, bias=bias, weight_offset=offset, group_size=size)
            for size, (weight, bias), offset in product(sizes, roles, offsets)
        ]

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(not is_patched(original_class))
        settings = settings_of(module, original_class)
        # PyTorch's RMSNorm then chooses eps by the dtype.
        require(not any("eps" in name and value is None for name, value in settings.items()))
        names = [name for name, each in module._parameters.items() if each is not None]
        shape = module._parameters[names[0]].shape if names else settings.get("normalized_shape", (None,))
        (width,) = (shape,) if isinstance(shape, int) else shape
        twin = probe.twin(module, original_class)

        def inputs(leading: tuple[int, ...], size: int = width or 24) -> list[Tensor]:
            # Rows of all sizes, so that eps matters in some and not in others.
            x = (probe.random(6, size) + 0.5) * torch.tensor([[1e3], [1], [3e-2], [1e-3], [1e-4], [1e-6]])
            return [each.view(*leading, size) for each in (x, 3 * probe.random(6, size))[: 1 + cls._is_gated]]

        def confirms(form: _Form, *given: Tensor) -> bool:
            copies = [each.clone() for each in given]
            got = probe.run(_OPS, twin.forward, *copies)
            return agree(got, _formula(form, twin, cls._is_centred, *given)) and all(map(torch.equal, copies, given))

        eps = _eps_of_code(module, original_class, probe, width or 24, cls._is_gated)
        # A sigmoid before the norm skews the measure, so settings that are merely near it are tried too.
        near = [n for n, v in settings.items() if type(v) is float and math.isclose(v, eps, rel_tol=0.5)]
        mentioned = code_of(original_class).names & vars(module).keys()
        bases = [_Form(settings[name], name if name in mentioned else None, width) for name in near]
        bases.append(_Form(float(f"{eps:.4g}"), None, width))
        numbers = numbers_of(module, original_class)
        given = inputs(_SHAPES[0])
        form = next(each for base in bases for each in cls._variants(base, names, numbers) if confirms(each, *given))
        require(width is not None or confirms(form, *inputs(_SHAPES[0], 40)))
        ranks = tuple(len(each) + 1 for each in _SHAPES if holds(functools.partial(confirms, form, *inputs(each))))

        def keeps_dtype(dtype: torch.dtype, weight_dtype: torch.dtype | None) -> bool:
            cast = probe.twin(module, original_class, **{n: getattr(twin, n).to(weight_dtype) for n in names})
            return cast.forward(*(each[:1, :1].to(dtype) for each in given)).dtype == dtype

        pairs: list[Any] = list(product(FLOAT_TYPES, FLOAT_TYPES if names else [None]))
        if "rms_norm" in code_of(original_class).names:  # PyTorch's warns of mixed dtypes.
            pairs = [pair for pair in pairs if pair[1] in (pair[0], None)]
        dtypes = tuple(pair for pair in pairs if holds(functools.partial(keeps_dtype, *pair)))
        if cls._is_gated:
            is_wide = holds(lambda: twin.forward(given[0], given[1].bfloat16()).dtype == torch.float32)
            form = form._replace(takes_narrow_gate=is_wide)
        return form._replace(ranks=ranks, dtypes=dtypes, absent=tuple(n for n in module._parameters if n not in names))

    def _weight_for(self, form: _Form, x: Any) -> tuple[bool, Any]:
        """Whether the probe has covered this input, and the weight."""
        if not (isinstance(x, Tensor) and x.dim() in form.ranks and suits_kernels(x)):
            return False, None
        weight = _parameter(self, form.weight)
        if weight is None:
            fits = (x.dtype, None) in form.dtypes and form.width in (None, x.shape[-1])
        else:
            fits = (x.dtype, weight.dtype) in form.dtypes and weight.shape == x.shape[-1:]
        for name in form.absent:
            fits = fits and getattr(self, name) is None
        return fits, weight

    def _eps_of(self, form: _Form) -> float:
        # Read from the module, so that compiled code is guarded by it.
        return form.eps if form.eps_name is None else getattr(self, form.eps_name)


class RMSNorm(_Norm):
    def forward(self, *arguments: Any, **named: Any) -> Any:
        form = self.form
        if form is not None and len(arguments) == 1 and not named:
            x = arguments[0]
            fits, weight = self._weight_for(form, x)
            if fits and form.group_size is None:
                return norm.rms_norm(x, weight, self._eps_of(form), weight_offset=form.weight_offset)
            if fits:  # Only the gated op has groups.
                weight = weight.float() + form.weight_offset if form.weight_offset else weight
                return norm.gated_rms_norm(x, None, weight, self._eps_of(form), group_size=form.group_size)
        return self.original_forward(*arguments, **named)


class LayerNorm(_Norm):
    _is_centred = True

    def forward(self, *arguments: Any, **named: Any) -> Any:
        form = self.form
        if form is not None and len(arguments) == 1 and not named:
            x, bias = arguments[0], _parameter(self, form.bias)
            fits, weight = self._weight_for(form, x)
            if fits and (bias is None or bias.dtype == weight.dtype) and not needs_grad(x, weight, bias):
                return norm.layer_norm(x, weight, bias, self._eps_of(form), weight_offset=form.weight_offset)
        return self.original_forward(*arguments, **named)


class GatedRMSNorm(_Norm):
    """Set `route` to choose between the fused and the split kernels."""

    route: Literal["auto", "fused", "split"] = "auto"
    _is_gated = True

    @classmethod
    def _variants(cls, base: _Form, names: list[str], numbers: list[Any]) -> list[_Form]:
        return [
            base._replace(weight=next(iter(names), None), activation=kind, norm_before_gate=before, group_size=size)
            for size, before, kind in product(_group_sizes(base, numbers), (True, False), _GATES)
        ]

    def serves(self, x: Tensor, gate: Any) -> bool:
        """The op takes these inputs, where they lie."""
        form = self.form
        if form is None or not self._weight_for(form, x)[0]:
            return False
        if not isinstance(gate, Tensor) or gate.shape != x.shape:
            return False
        return gate.dtype == x.dtype or (form.takes_narrow_gate and x.dtype == torch.float32 and suits_kernels(gate))

    def forward(self, *arguments: Any, out: Tensor | None = None, **named: Any) -> Any:
        given = (*arguments, *named.values())
        if len(given) != 2 or list(named) not in ([], ["gate"]) or not self.serves(*given):
            result = self.original_forward(*arguments, **named)
            return result if out is None else out.copy_(result)
        form = self._form
        return norm.gated_rms_norm(
            given[0],
            given[1],
            _parameter(self, form.weight),
            self._eps_of(form),
            activation=form.activation,
            norm_before_gate=form.norm_before_gate,
            group_size=form.group_size,
            route=self.route,
            out=out,
        )
