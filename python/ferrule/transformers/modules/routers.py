"""The router of a mixture of experts: one GEMV for the logits, and one kernel for the choice and the weights."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ferrule.ops.linear import linear
from ferrule.ops.moe import moe_route
from ferrule.runtime.backends import is_batch_invariant
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.modules.projections import apply_linear
from ferrule.transformers.modules.replacement import Replacement, original_class_of, suits_kernels
from ferrule.transformers.recognise.code import code_of
from ferrule.transformers.recognise.probe import MismatchError, Probe, agree, require, widths_of
from ferrule.transformers.recognise.structure import is_patched, numbers_of, outline_of

_OPS = frozenset(
    {"mm", "addmm", "_softmax", "sigmoid", "topk", "max", "amax", "sum", "add", "mul", "div", "gather", "scatter"}
    | {"masked_fill", "bitwise_not"}
)
_MAX_GROUPS = 256
# Up to here a step can be replayed. Beyond, PyTorch's fp32 GEMM is the faster.
_ROUTED_TOKENS = 256
_PROBE_TOKENS = 96
_ARGUMENT = "<argument>"


class _Dtypes(NamedTuple):
    x: torch.dtype
    weight: torch.dtype
    gemm: torch.dtype
    logits: torch.dtype
    weights: torch.dtype


class _Form(NamedTuple):
    child: str | None
    """The linear layer that has the weight. None if the router has it."""
    calls_child: bool
    weight: str
    bias: str | None
    """Of the logits."""
    choice_bias: str | None
    order: tuple[str, ...]
    """Of the results."""
    top_k: int
    sigmoid: bool
    normalize: bool
    groups: int
    top_groups: int
    scale: float
    takes_bias: bool = False
    """A second argument is the bias for the choice."""
    ranks: tuple[int, ...] = ()
    dtypes: tuple[_Dtypes, ...] = ()


class _Linear(nn.Module):
    """Takes the place of a linear child. It shows a weight only if the child has a plain one."""

    def __init__(self, real: Any, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._weight = weight
        self.inputs: list[Tensor] = []
        if type(real) is nn.Linear:
            self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x)
        return functional.linear(x, self._weight)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def _route(form: _Form, logits: Tensor, bias: Tensor | None, out: Any = None) -> tuple[Tensor, Tensor]:
    return moe_route(
        logits,
        form.top_k,
        normalize=form.normalize,
        sigmoid=form.sigmoid,
        bias=bias,
        groups=form.groups,
        top_groups=form.top_groups,
        scale=form.scale,
        out=out,
    )


def _by_expert(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    ids, order = ids.sort(-1)
    return weights.gather(-1, order), ids


def _variants(base: _Form, experts: int, numbers: list[Any], biases: list[str]) -> Iterator[_Form]:
    counts = [each for each in numbers if type(each) is int and 0 < each <= _MAX_GROUPS]
    groupings = [(a, b) for a, b in permutations(counts, 2) if b < a and experts % a == 0]
    for groups, top_groups in [(1, 1), *groupings]:
        if base.top_k <= experts // groups * top_groups:
            for sigmoid, bias in [*((True, each) for each in biases), (False, None), (True, None)]:
                yield base._replace(groups=groups, top_groups=top_groups, sigmoid=sigmoid, choice_bias=bias)


class _Examination:
    def __init__(self, module: Any, kind: Any, probe: Probe) -> None:
        self.module, self.kind, self.probe = module, kind, probe
        real = _tensors_of(module)
        self.child = next(iter(module._modules), None)
        self.weight_name = "weight" if self.child else next(name for name, each in real.items() if each.dim() == 2)
        sizes = widths_of(module._modules[self.child]) if self.child else real[self.weight_name].shape[::-1]
        self.width, self.experts = sizes or (0, 0)
        # Of low rank, since that many random numbers would take longer than all the rest.
        self.weight = probe.random(self.experts, 32) @ (probe.random(32, self.width) * (32 * self.width) ** -0.5)
        self.cast = functools.cache(self.weight.to)
        self.vectors = {name: 0.2 * probe.random(self.experts) for name, each in real.items() if each.dim() == 1}
        self.argument: list[Tensor] = []

    def run(self, x: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Any, list[Tensor]]:
        """The result with parameters of this dtype, and the inputs that the child got."""
        tensors = {name: each.to(dtype) for name, each in self.vectors.items()} | {self.weight_name: self.cast(dtype)}
        children = {name: _Linear(each, self.cast(dtype)) for name, each in self.module._modules.items()}
        twin = self.probe.twin(self.module, self.kind, children, **tensors)
        result = self.probe.run(_OPS, twin.forward, x, *self.argument)
        require(type(result) is tuple)
        return result, [each for child in children.values() for each in child.inputs]

    def form(self) -> _Form:
        x = self.probe.random(_PROBE_TOKENS, self.width)
        parameters = inspect.signature(self.kind.forward).parameters.values()
        if sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) == 3:
            self.argument = [0.2 * self.probe.random(self.experts)]
        shapes = [(_PROBE_TOKENS,), (2, _PROBE_TOKENS // 2)]
        runs = {}
        for shape in shapes:
            with contextlib.suppress(Exception):
                runs[len(shape) + 1] = self.run(x.view(*shape, -1).clone())
        result, inputs = next(iter(runs.values()))
        require(len(inputs) <= 1)
        plain = x @ self.weight.T
        candidates = {None: plain} | {name: plain + each for name, each in self.vectors.items() if not self.child}
        found = [(i, name) for i, got in enumerate(result) for name, each in candidates.items() if agree(got, each)]
        at, bias = found[0]
        order = tuple(
            "logits" if i == at else "ids" if got.dtype == torch.int64 else "weights" for i, got in enumerate(result)
        )
        require(sorted(order) == ["ids", "logits", "weights"])
        ids = result[order.index("ids")]
        base = _Form(self.child, bool(inputs), self.weight_name, bias, None, order, ids.shape[1], False, True, 1, 1, 1)
        form = self._choice(base, candidates[bias], *_by_expert(result[order.index("weights")], ids))
        ranks = tuple(rank for rank, (each, _) in runs.items() if all(map(agree, each, result)))
        few = x[:2] if ranks[0] == 2 else x[None, :2]
        dtypes = []
        for pair in product(FLOAT_TYPES, FLOAT_TYPES):
            with contextlib.suppress(Exception):
                dtypes.append(self._dtypes(form, few, *pair))
        return form._replace(takes_bias=bool(self.argument), ranks=ranks, dtypes=tuple(dtypes))

    def _choice(self, base: _Form, logits: Tensor, weights: Tensor, ids: Tensor) -> _Form:
        biases = {name: each for name, each in self.vectors.items() if name != base.bias}
        if self.argument:
            biases[_ARGUMENT] = self.argument[0]
        numbers = numbers_of(self.module, self.kind)
        for variant in _variants(base, self.experts, numbers, list(biases)):
            for normalize in (True, False):
                form = variant._replace(normalize=normalize)
                got, got_ids = _by_expert(*_route(form, logits, biases.get(form.choice_bias or "")))
                if not torch.equal(got_ids, ids):
                    break
                for scale in (1.0, *numbers):
                    if agree(got * scale, weights):
                        return form._replace(scale=float(scale))
        raise MismatchError

    def _dtypes(self, form: _Form, x: Tensor, dtype: torch.dtype, weight_dtype: torch.dtype) -> _Dtypes:
        result, inputs = self.run(x.to(dtype), weight_dtype)
        named = dict(zip(form.order, result, strict=True))
        logits = named["logits"]
        # Logits that a GEMM in 16 bits has rounded may be returned as fp32.
        is_rounded = torch.equal(logits, logits.to(dtype).to(logits.dtype))
        gemm = inputs[0].dtype if inputs else dtype if is_rounded else logits.dtype
        return _Dtypes(dtype, weight_dtype, gemm, logits.dtype, named["weights"].dtype)


class FusedRouter(Replacement[_Form]):
    outline = staticmethod(outline_of)

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        if len(module._modules) > 1 or type(module) in (nn.Linear, nn.Embedding):
            return False
        ranks = [each.dim() for each in _tensors_of(module).values()]
        matrices = ranks.count(2) + sum(widths_of(each) is not None for each in module._modules.values())
        is_shaped = matrices == 1 and len(ranks) - ranks.count(1) + len(module._modules) == 1
        return is_shaped and "topk" in code_of(original_class_of(module)).names

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(not is_patched(original_class))
        return _Examination(module, original_class, probe).form()

    def forward(self, *arguments: Any, **named: Any) -> Any:
        form = self.form
        dtypes = None if form is None or named else self._dtypes_for(form, arguments)
        if form is None or dtypes is None:
            return self.original_forward(*arguments, **named)
        x = arguments[0].flatten(0, -2).to(dtypes.gemm)
        logits = self._logits(form, x)
        if form.choice_bias is None:
            bias = None
        else:
            bias = arguments[1] if form.choice_bias == _ARGUMENT else getattr(self, form.choice_bias)
        out = None
        if dtypes.weights != logits.dtype:
            shape = len(x), form.top_k
            out = x.new_empty(shape, dtype=dtypes.weights), x.new_empty(shape, dtype=torch.int64)
        weights, ids = _route(form, logits, bias, out)
        results = {"logits": logits.to(dtypes.logits), "weights": weights, "ids": ids}
        return tuple(results[name] for name in form.order)

    def _dtypes_for(self, form: _Form, arguments: tuple[Any, ...]) -> _Dtypes | None:
        """None unless the probe has covered these arguments."""
        if len(arguments) != 1 + form.takes_bias or not all(isinstance(each, Tensor) for each in arguments):
            return None
        x = arguments[0]
        if x.dim() not in form.ranks or not suits_kernels(x) or (form.takes_bias and arguments[1].dim() != 1):
            return None
        owner: Any = self if form.child is None else self._modules[form.child]
        has_weight = form.child is None or type(owner) is nn.Linear
        weight_dtype = getattr(owner, form.weight).dtype if has_weight else x.dtype
        for each in form.dtypes:
            if each.x == x.dtype and each.weight == weight_dtype:
                return each
        return None

    def _logits(self, form: _Form, x: Tensor) -> Tensor:
        owner = self if form.child is None else self._modules[form.child]
        if form.calls_child:
            return apply_linear(owner, x)
        weight, bias = getattr(owner, form.weight), None if form.bias is None else getattr(self, form.bias)
        if len(x) <= _ROUTED_TOKENS or x.dtype != torch.float32 or is_batch_invariant():
            return linear(x, weight, bias)
        return functional.linear(x, weight.float(), None if bias is None else bias.float())
