"""Packs the matrices of a loaded model."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from ferrule.ops.packed import pack
from ferrule.transformers.alignment import aligned
from ferrule.transformers.modules.experts import ExpertMatrices
from ferrule.transformers.modules.quantized import SharedWeight, make_quantized
from ferrule.transformers.modules.replacement import Replacement
from ferrule.transformers.quantize.encode import encode
from ferrule.transformers.quantize.mixes import Mix
from ferrule.transformers.quantize.plan import plan_types
from ferrule.transformers.quantize.targets import Target


def pack_matrix(target: Target, name: str, matrix: Tensor) -> SharedWeight:
    """For a part of a planned target."""
    qtype = target.types[name]
    data = encode(matrix.contiguous(), qtype, is_embedding=target.is_table)
    return SharedWeight(pack(data, qtype), (qtype, target.earlier_type) if target.earlier_type else ())


def pack_part(target: Target, name: str, values: Tensor, device: torch.device) -> SharedWeight:
    """`values` are those of the parameter that has the part."""
    return pack_matrix(target, name, target.parts[name].view(aligned(values.detach().to(device))))


def _restore_class(module: nn.Module) -> None:
    """Undoes what an earlier `accelerate` did for the float weights."""
    if isinstance(module, Replacement):
        module.__class__ = module.original_class
        vars(module).update(_form=None, _bindings=())


def install(target: Target, weights: Mapping[str, SharedWeight], dtype: torch.dtype) -> None:
    """Makes the target's module a quantised one, in place."""
    module = target.module
    _restore_class(module)
    if target.packed_class is None:
        make_quantized(module, weights[""], dtype, target.is_plain)
        return
    target.packed_class.take_over(module)
    for name, shared in weights.items():
        if name:
            matrices = ExpertMatrices(shared, module._modules[name].get("bias"), dtype)
            module._modules[name] = matrices.train(module.training)
        else:
            module.hold(shared, dtype)


def quantize_matrices(model: nn.Module, mix: Mix, skipped: Collection[nn.Module] = ()) -> None:
    targets = plan_types(model, mix, skipped)
    if any(each.is_meta for target in targets for each in target.parameters()):
        raise ValueError("accelerate: quantize needs the weights' values, and some are on the meta device")
    # Taken while all weights are alive, since a freed one's id may come again.
    keys = [
        {
            name: (id(target.module.get_parameter(part.parameter)), name, part.view)
            for name, part in target.parts.items()
        }
        for target in targets
    ]
    done: dict[object, SharedWeight] = {}
    for target, key in zip(targets, keys, strict=True):
        for name, part in target.parts.items():
            values = target.module.get_parameter(part.parameter)
            if key[name] not in done:
                done[key[name]] = pack_part(target, name, values, values.device)
        install(target, {name: done[each] for name, each in key.items()}, values.dtype)
