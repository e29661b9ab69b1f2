"""What the user is told if the `quantize` argument was not met."""

import functools
import warnings
from collections.abc import Collection

from torch import nn

from ferrule.transformers.modules.quantized import QuantizedMatrix
from ferrule.transformers.quantize.kept import kept_in_floats
from ferrule.transformers.quantize.mixes import Mix, type_for_width

# Every model keeps some small matrices, which are not worth a warning.
_SHARE_THAT_MAY_STAY = 0.1


def _float_matrices(model: nn.Module, skipped: Collection[nn.Module]) -> dict[str, int]:
    """The sizes of those that were not kept on purpose."""
    kept = {id(each) for module in (*kept_in_floats(model), *skipped) for each in module.parameters(recurse=False)}
    return {name: each.numel() for name, each in model.named_parameters() if each.dim() > 1 and id(each) not in kept}


def warn_if_unmet(function: str, model: nn.Module, mix: Mix, skipped: Collection[nn.Module] = ()) -> None:
    weights = [module.shared.packed for module in model.modules() if isinstance(module, QuantizedMatrix)]
    blocks = [weight for weight in weights if weight.qtype.block_size > 1]
    allowed = functools.cache(mix.types_for)
    floats = _float_matrices(model, skipped)
    total = sum(floats.values()) + sum(each.shape.numel() for each in set(weights))
    why = "a matrix is packed if it is a linear layer, an embedding or a table of experts whose width fits a block"
    # A mix allows a wide type for a few matrices, such as the head and its embedding, but not for all.
    has_usual = len(blocks) <= 2 or any(each.qtype == type_for_width(mix.usual, each.shape[-1]) for each in blocks)
    if others := [each.qtype.name for each in blocks if not has_usual or each.qtype not in allowed(each.shape[-1])]:
        message = f"{len(others)} matrices stay {', '.join(sorted(set(others)))}, since only floats are quantised"
    elif method := getattr(getattr(model, "hf_quantizer", None), "quantization_config", None):
        message = f"the matrices that Transformers has quantised by {type(method).__name__} stay as they are"
    elif not blocks:
        message = f"it quantised nothing: {why}"
    elif (share := sum(floats.values()) / total) > _SHARE_THAT_MAY_STAY:
        message = f"{share:.0%} of the weights stay floats, such as {max(floats, key=floats.__getitem__)}: {why}"
    else:
        return
    warnings.warn(f"{function} was asked for {mix.name}, but {message}", stacklevel=4)
