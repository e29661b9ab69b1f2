"""Float experts, as an entry in Transformers' experts interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from ferrule.ops.quant import quantized_moe
from ferrule.runtime.backends import has_kernels, is_recording
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.modules.expert_gates import apply_gate, gate_of, halves
from ferrule.transformers.modules.experts import Experts, combine, uses_interface
from ferrule.transformers.modules.projections import FEW_TOKENS
from ferrule.transformers.modules.replacement import is_watched, suits_kernels, vendor_wins_prefill

NAME = "ferrule"


@dataclass(frozen=True)
class OriginalExperts:
    """The implementation that the model had. Unpickling it imports this file, which registers the entry."""

    name: str | None


def store_by_rows(table: Tensor) -> None:
    """Changes the strides of a table `[E, in, out]` to those of the kernel. Its shape and values stay."""
    if type(table) is nn.Parameter and table.dtype in FLOAT_TYPES and has_kernels(table.device.type):
        table.data = table.data.mT.contiguous().mT


def suits_float_kernel(x: Tensor, pairs: int, *tables: Tensor) -> bool:
    """For `pairs` of a token and an expert, and tables `[E, out, in]`."""
    if not suits_kernels(x) or any(each.dtype != x.dtype or each.stride(-1) != 1 for each in tables):
        return False
    # With about one token for each expert, none of their bytes is read much more than once.
    is_few = len(x) <= FEW_TOKENS or pairs <= 2 * len(tables[0])
    if is_few or not vendor_wins_prefill(x):
        return True
    # The other implementations read the routing on the host, which a recording cannot. With more tokens for each
    # expert, a GPU's kernel rounds to bf16.
    return is_recording() and (x.dtype == torch.bfloat16 or pairs <= FEW_TOKENS * len(tables[0]))


def _original_forward(module: Any, *arguments: Tensor) -> Tensor:
    name = vars(module).get("_original_experts", OriginalExperts(None)).name
    # The interface's decorator wraps the class's own loop over the experts.
    forwards: list[Any] = [vars(kind).get("forward") for kind in type(module).__mro__]
    eager = next(each.__wrapped__ for each in forwards if hasattr(each, "__wrapped__"))
    return ALL_EXPERTS_FUNCTIONS.get(name, eager)(module, *arguments)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, ids = hidden_states, top_k_index
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    is_plain = all(type(each) in (nn.Parameter, Tensor) for each in (up, down)) and not module.training
    # Expert parallelism gives ids past the table. Transformers 5.17 adds it by hooks.
    is_plain = is_plain and not getattr(module, "_is_expert_parallel", False) and not is_watched(module)
    if module.is_transposed:
        up, down = up.mT, down.mT
    if not (is_plain and x.dim() == 2 and suits_float_kernel(x, ids.numel(), up, down)):
        return _original_forward(module, x, ids, top_k_weights)
    biases = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    inner = quantized_moe(x, up, FLOAT_TYPES[x.dtype], ids, bias=biases[0])
    inner = apply_gate(module, *halves(module, inner)) if module.has_gate else module.act_fn(inner)
    return combine(module, quantized_moe(inner, down, FLOAT_TYPES[x.dtype], ids, bias=biases[1]), ids, top_k_weights)


ExpertsInterface.register(NAME, experts_forward)


def use_ferrule_experts(model: nn.Module) -> None:
    tables: list[Any] = [each for each in model.modules() if uses_interface(each) and not isinstance(each, Experts)]
    # Layers share a config, so all are looked at before any is changed.
    for module in tables:
        if (name := module.config._experts_implementation) != NAME:
            module._original_experts = OriginalExperts(name)
        for table in module.parameters(recurse=False):
            if module.is_transposed and table.dim() == 3:
                store_by_rows(table)
    for module in tables:
        # A dictionary leaves the sub-configs as they are.
        module.config._experts_implementation = {"": NAME}
    for module in model.modules():
        if uses_interface(module) and module.has_gate:
            gate_of(module)  # The compiler cannot run the probe.
