"""Packs the matrices of a loaded model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ferrule.runtime.quant_type import QuantType
from ferrule.transformers.modules.experts import ExpertMatrices, Part
from ferrule.transformers.modules.quantized import SharedWeight, make_quantized, quantize_matrix
from ferrule.transformers.modules.replacement import Replacement
from ferrule.transformers.quantize.targets import Target, find_targets


def pack_part(part: Part, values: Tensor, qtype: QuantType, device: torch.device) -> SharedWeight:
    is_aligned = values.data_ptr() % values.element_size() == 0  # A view of a mapped file need not be.
    packed = quantize_matrix(part.view(values.detach().to(device, copy=not is_aligned)).contiguous(), qtype, device)
    assert packed is not None
    return SharedWeight(packed)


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


def quantize_matrices(model: nn.Module, qtype: QuantType) -> None:
    targets = [each for each in find_targets(model) if each.fits(qtype)]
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
                done[key[name]] = pack_part(part, values, qtype, values.device)
        install(target, {name: done[each] for name, each in key.items()}, values.dtype)
