"""Tables of experts that do not use Transformers' experts interface, in floats and packed."""

from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.moe import moe_combine
from ferrule.ops.quant import quantized_moe
from ferrule.runtime.backends import is_recording
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.modules.activations import glu
from ferrule.transformers.modules.experts import Experts, Part, uses_interface
from ferrule.transformers.modules.experts_interface import store_by_rows, suits_float_kernel
from ferrule.transformers.modules.quantized import QuantizedMatrix, mixed_class
from ferrule.transformers.modules.replacement import Replacement, original_class_of
from ferrule.transformers.recognise.probe import BlackBox, Probe, agree, require

_PRODUCTS = {"bmm", "linear", "matmul", "mm", "mul"}
_ROUTING = {
    *("_local_scalar_dense", "add", "aminmax", "arange", "eq", "greater", "gt", "index", "index_add", "item", "max"),
    *("min", "nonzero", "one_hot", "scatter", "sum", "where"),
}
_EXPERTS, _HIDDEN, _INNER = 3, 8, 5


def _shrunk(twin: Any, sizes: dict[int, int]) -> Any:
    """The real tables are too large for a probe, so the attributes that hold their sizes get small ones."""
    for name, value in list(vars(twin).items()):
        if type(value) is int and value in sizes:
            vars(twin)[name] = sizes[value]
    return twin


def _small_sizes(*real: int) -> dict[int, int]:
    """Sizes that are equal stay equal."""
    return dict(zip(real, (_EXPERTS, _HIDDEN, _INNER), strict=True))


def _has_tables(module: nn.Module, dims: int, *names: str) -> bool:
    tables = module._parameters
    return tables.keys() == set(names) and all(each is not None and each.dim() == dims for each in tables.values())


def _ids_of_blocks(x: Tensor, experts: int) -> Tensor:
    """A row of zeros gives zeros, so its expert is not read."""
    ids = torch.arange(len(x), device=x.device) // max(len(x) // experts, 1)
    return torch.where(x.any(-1), ids, -1)[:, None]


class PackedBlockExperts(Experts):
    @classmethod
    def parts_of(cls, module: Any) -> dict[str, Part]:
        return {
            "gate_proj": Part("gate_up_proj", lambda values: values.mT.chunk(2, 1)[0]),
            "up_proj": Part("gate_up_proj", lambda values: values.mT.chunk(2, 1)[1]),
            "down_proj": Part("down_proj", lambda values: values.mT),
        }

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x, table = hidden_states.flatten(0, -2), self.down_proj
        assert isinstance(table, QuantizedMatrix)
        return self.results_of(x, _ids_of_blocks(x, table.shared.packed.shape[0]))[:, 0]


class BlockExperts(Replacement[bool]):
    """As in Llama 4: each expert gets a block of all the tokens, with zeros for those that did not choose it."""

    packed_class = PackedBlockExperts
    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    act_fn: nn.Module

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return _has_tables(module, 3, "gate_up_proj", "down_proj") and not uses_interface(module)

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> bool:
        experts, inner, hidden = module.down_proj.shape
        sizes = _small_sizes(experts, hidden, inner)
        experts, inner, hidden = sizes[experts], sizes[inner], sizes[hidden]
        up, down = probe.random(experts, hidden, 2 * inner), probe.random(experts, inner, hidden)
        activation, x = BlackBox(probe, inner), probe.random(experts, 2, hidden)
        twin = probe.twin(module, original_class, {"act_fn": activation}, gate_up_proj=up, down_proj=down)
        got = probe.run(_PRODUCTS, _shrunk(twin, sizes).forward, x.flatten(0, 1))
        gate, value = (x @ up).chunk(2, -1)
        require(agree(got, ((activation(gate) * value) @ down).flatten(0, 1)))
        return True

    def _adopt(self, form: bool | None) -> None:
        for table in self.parameters(recurse=False) if form else ():
            store_by_rows(table)
        super()._adopt(form)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, up, down = hidden_states.flatten(0, -2), self.gate_up_proj.mT, self.down_proj.mT
        if self.form is None or self.training or not suits_float_kernel(x, len(x), up, down):
            return self.original_forward(hidden_states)
        ids, qtype = _ids_of_blocks(x, len(up)), FLOAT_TYPES[x.dtype]
        inner = glu(self.act_fn, *quantized_moe(x, up, qtype, ids).chunk(2, -1))
        return quantized_moe(inner, down, qtype, ids)[:, 0]


class PackedFlatExperts(Experts):
    mlp: Any

    @classmethod
    def parts_of(cls, module: Any) -> dict[str, Part]:
        def split(values: Tensor) -> Tensor:
            return values.unflatten(0, (module.num_experts, -1))

        down = Part("mlp.w2", lambda values: split(values).mT)
        return {"gate_proj": Part("mlp.w1", split), "up_proj": Part("mlp.v1", split), "down_proj": down}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids = hidden_states.flatten(0, -2), top_k_index
        inner = glu(self.mlp.activation_fn, self.gate_proj(x, ids), self.up_proj(x, ids))
        return moe_combine(self.down_proj(inner, ids), top_k_weights).view(len(hidden_states), -1, x.shape[-1])


class FlatExperts(Replacement[bool]):
    """As in DBRX: a child holds three matrices `[experts * inner, hidden]`."""

    packed_class = PackedFlatExperts
    mlp: Any
    num_experts: int

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return module._modules.keys() == {"mlp"} and _has_tables(module.get_submodule("mlp"), 2, "w1", "v1", "w2")

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> bool:
        real = module.num_experts, module.mlp.w1.shape[1], len(module.mlp.w1) // module.num_experts
        sizes = _small_sizes(*real)
        experts, hidden, inner = (sizes[each] for each in real)
        tables = {name: probe.random(experts * inner, hidden) for name in ("w1", "v1", "w2")}
        activation, x = BlackBox(probe, inner), probe.random(2, 2, hidden)
        mlp = _shrunk(probe.twin(module.mlp, type(module.mlp), {"activation_fn": activation}, **tables), sizes)
        twin = _shrunk(probe.twin(module, original_class, {"mlp": mlp}), sizes)
        weights, ids = probe.random(4, experts).topk(2)
        got = probe.run(_PRODUCTS | _ROUTING, twin.forward, x, ids, weights)
        gate, up, down = (each.unflatten(0, (experts, -1))[ids] for each in tables.values())
        rows = x.view(4, 1, 1, hidden)
        results = ((activation(rows @ gate.mT) * (rows @ up.mT)) @ down)[:, :, 0]
        require(agree(got, (results * weights[..., None]).sum(1).view_as(x)))
        return True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids = hidden_states.flatten(0, -2), top_k_index
        gate, up, down = (each.unflatten(0, (self.num_experts, -1)) for each in (self.mlp.w1, self.mlp.v1, self.mlp.w2))
        # No strides of `w2` give the kernel's rows, so the chosen experts' matrices are gathered.
        is_few = ids.numel() <= 2 * len(down) and suits_float_kernel(x, ids.numel(), gate, up)
        if self.form is None or self.training or not is_few:
            return self.original_forward(hidden_states, top_k_index, top_k_weights)
        qtype = FLOAT_TYPES[x.dtype]
        inner = glu(self.mlp.activation_fn, quantized_moe(x, gate, qtype, ids), quantized_moe(x, up, qtype, ids))
        results = (inner.unsqueeze(-2) @ down[ids]).squeeze(-2)
        return moe_combine(results, top_k_weights).view(len(hidden_states), -1, x.shape[-1])


def _ids_of_runs(counts: Any, x: Tensor) -> Tensor:
    ends = torch.as_tensor(counts, device=x.device).cumsum(0)
    return torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)[:, None]


class PackedSortedExperts(QuantizedMatrix):
    @classmethod
    def parts_of(cls, module: Any) -> dict[str, Part]:
        return {"": Part("weight")}

    @classmethod
    def take_over(cls, module: Any) -> None:
        del module.weight
        module.__class__ = mixed_class(cls, type(module))

    def forward(self, inputs: Tensor, expert_size: Any) -> Tensor:
        return quantized_moe(inputs, self.shared.packed, self.type_id, _ids_of_runs(expert_size, inputs))[:, 0]


class SortedExperts(Replacement[bool]):
    """As in JetMoE: one projection, of rows that are sorted by expert, with the count of each expert's rows."""

    packed_class = PackedSortedExperts
    weight: nn.Parameter

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return _has_tables(module, 3, "weight") and not module._modules and hasattr(module, "num_experts")

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> bool:
        table, x, counts = probe.random(_EXPERTS, _INNER, _HIDDEN), probe.random(5, _HIDDEN), [2, 0, 3]
        twin = _shrunk(probe.twin(module, original_class, weight=table), {len(module.weight): _EXPERTS})
        got = probe.run(_PRODUCTS, twin.forward, x, counts)
        require(agree(got, (table[_ids_of_runs(counts, x)[:, 0]] @ x[..., None])[..., 0]))
        return True

    def forward(self, inputs: Tensor, expert_size: Any) -> Tensor:
        if self.form is None or self.training or not suits_float_kernel(inputs, len(inputs), self.weight):
            return self.original_forward(inputs, expert_size.tolist() if torch.is_tensor(expert_size) else expert_size)
        return quantized_moe(inputs, self.weight, FLOAT_TYPES[inputs.dtype], _ids_of_runs(expert_size, inputs))[:, 0]


def _sort_by_expert(logits: Tensor, top_k: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    best, ids = logits.topk(top_k, 1)
    order = ids.flatten().argsort(stable=True)
    counts = (ids.view(-1, 1) == torch.arange(logits.shape[1], device=ids.device)).sum(0)
    return order, order // top_k, best.softmax(1).to(dtype).flatten()[order], counts, logits


class SortingRouter(Replacement[bool]):
    """The router of `SortedExperts`. In a recording it gives the counts as a tensor, since a list would be fixed."""

    layer: nn.Module
    top_k: int

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return module._modules.keys() == {"layer"} and hasattr(module, "top_k")

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> bool | None:
        layer, x = BlackBox(probe, _HIDDEN, module.layer.out_features), probe.random(2, _HIDDEN)
        twin = probe.twin(module, original_class, {"layer": layer})
        got = probe.run({"_softmax", "div", "index", "scatter", "softmax", "sort", "sum", "topk"}, twin.forward, x)
        expected = _sort_by_expert(layer(x), module.top_k, x.dtype)
        return all(agree(torch.as_tensor(a), b) for a, b in zip(got, expected, strict=True)) or None

    def forward(self, hidden_states: Tensor) -> Any:
        if self.form is None or not is_recording():
            return self.original_forward(hidden_states)
        return _sort_by_expert(self.layer(hidden_states).float(), self.top_k, hidden_states.dtype)


_TABLES: tuple[Any, ...] = BlockExperts, FlatExperts, SortedExperts
EXPERT_TABLES = *_TABLES, SortingRouter


def packed_class_of(module: nn.Module) -> Any:
    """None if no probe confirms a formula."""
    for kind in _TABLES:
        try:
            if kind.fits(module) and kind.find_form(module, original_class_of(module), Probe()):
                return kind.packed_class
        except Exception:  # Unknown code may fail in any way on a probe's input.
            continue
    return None
