"""The methods of a Transformers model that look for weights among its parameters, where packed ones are not."""

import functools
from typing import Any, NoReturn

from torch import nn

from ferrule.ops.packed import PackedWeight
from ferrule.transformers.adapters import load_adapter
from ferrule.transformers.modules.quantized import QuantizedEmbedding, QuantizedMatrix
from ferrule.transformers.overrides import override
from ferrule.transformers.packed_checkpoint import can_save, save_pretrained

_NO_CHECKPOINT = "only a whole causal language model has a quantised checkpoint; keep the state_dict of any other"
_NO_FLOATS = "the weights are quantised and packed, and it needs floats; call it before quantising"
_REFUSALS = {
    "save_pretrained": _NO_CHECKPOINT,
    "push_to_hub": "save a quantised model with save_pretrained, and upload the folder",
    "save_distributed_checkpoint": "save a quantised model with save_pretrained",
    "init_weights": _NO_FLOATS,
    "initialize_weights": _NO_FLOATS,
    "dequantize": "quantising keeps no float weights; load the model without quantize, or use ferrule.dequantize",
}


def _packed_weights(model: nn.Module, but_for: Any = ()) -> list[PackedWeight]:
    """Tied ones come once."""
    matrices = [module for module in model.modules() if isinstance(module, QuantizedMatrix)]
    left_out = {each.shared for each in matrices if isinstance(each, but_for)}
    return [shared.packed for shared in {each.shared for each in matrices} - left_out]


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, QuantizedMatrix) for module in model.modules())


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    packed = [] if only_trainable else _packed_weights(model, QuantizedEmbedding if exclude_embeddings else ())
    floats = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return floats + sum(weight.shape.numel() for weight in packed)


def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    floats = type(model).get_memory_footprint(model, return_buffers)
    return floats + sum(weight.nbytes for weight in _packed_weights(model))


def resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> Any:
    embedding = model.get_input_embeddings()
    if not any(isinstance(each, QuantizedMatrix) for each in (embedding, model.get_output_embeddings())):
        return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, mean_resizing)
    rows = embedding.weight.shape[0]
    wanted = rows if new_num_tokens is None else new_num_tokens
    if wanted + -wanted % (pad_to_multiple_of or 1) != rows:
        raise RuntimeError(f"resize_token_embeddings: {_NO_FLOATS}")
    return embedding


def refuse(method: str, *arguments: Any, **named: Any) -> NoReturn:
    raise RuntimeError(f"{method}: {_REFUSALS[method]}")


def _forget_packed_ties(owner: nn.Module) -> None:
    """Those share their weight already, and `tie_weights` would fail to find it among the parameters."""
    gone = tuple(f"{name}." for name, module in owner.named_modules() if isinstance(module, QuantizedMatrix))
    for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
        if isinstance(ties := getattr(owner, attribute, None), dict):
            vars(owner)[attribute] = {key: source for key, source in ties.items() if not source.startswith(gone)}


def _keep_dtype_and_device(owner: nn.Module) -> None:
    """A model has those of its first float parameter, which may have been packed."""
    matrix = None
    for module in owner.modules():
        if matrix is None and isinstance(module, QuantizedMatrix):
            matrix = module
        if floats := [each for each in module.parameters(recurse=False) if each.is_floating_point()]:
            if matrix is None or floats[0].dtype == matrix.activation_dtype:
                return
            break
    if matrix is not None:
        matrix.add_anchor()


def override_for_packed_weights(model: nn.Module) -> None:
    _keep_dtype_and_device(model)
    for owner in model.modules():
        if hasattr(type(owner), "save_pretrained") and is_quantized(owner):
            for function in (num_parameters, get_memory_footprint, resize_token_embeddings, load_adapter):
                override(owner, function.__name__, function)
            if hasattr(owner, "can_generate") and can_save(owner):
                override(owner, "save_pretrained", save_pretrained)
            for name in _REFUSALS:
                override(owner, name, functools.partial(refuse, name))
            _forget_packed_ties(owner)
            _keep_dtype_and_device(owner)
