"""A GGUF file's tensors, under the names and in the shapes of the checkpoint that vLLM expects."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.architectures.layouts import in_pairs
from ferrule.gguf.checkpoint import CheckpointTensor
from ferrule.gguf.reader import GgufFile
from ferrule.runtime.quant_type import FLOAT_TYPES, QuantType, width_of
from ferrule.transformers.loading.gguf_checkpoint import Checkpoint, as_checkpoint
from ferrule.transformers.private import as_saved
from ferrule.vllm.gguf.block_tensor import BlockTensor
from ferrule.vllm.gguf.store import Store

Named = tuple[str, Tensor]

# llama.cpp's converter reorders the rows of their q and k heads.
_PAIRS_NEIGHBOURS = ("llama", "mistral", "granite", "granitemoe", "olmo", "smollm3")


def checkpoint_for(file: GgufFile, text_config: Any) -> Checkpoint:
    """With the checks of `ferrule.load`. It corrects the config where a converter may have changed the model."""
    checkpoint = as_checkpoint(file)
    if ignored := checkpoint.unread_keys:
        warnings.warn(f"{file.paths[0]} has settings that Ferrule ignores: {ignored!r:.400}", stacklevel=2)
    config = checkpoint.model.config
    if (layers := config.num_hidden_layers) != text_config.num_hidden_layers:
        raise ValueError(f"it has {layers} layers, and the config {text_config.num_hidden_layers}")
    text_config.update({field: getattr(config, field) for field in ("vocab_size", "tie_word_embeddings")})
    vars(text_config).pop("quantization_config", None)  # It describes the makers' checkpoint, and not this file.
    return checkpoint


def _lazy(tensor: CheckpointTensor, store: Store) -> Tensor:
    if len(tensor.shape) < 2:
        return tensor.dequantize()
    if tensor.tiling is not None:  # vLLM's layer cannot put its input in the order of the file's columns.
        return BlockTensor.stored(store, tensor.shape, QuantType.F32, tensor.dequantize)
    return BlockTensor.stored(store, tensor.shape, tensor.qtype, tensor.read)


def tensors_of_checkpoint(checkpoint: Checkpoint, store: Store) -> Iterator[Named]:
    shapes = {key: each.shape for key, each in checkpoint.model.state_dict().items()}
    state: dict[str, Tensor] = {}
    for key, part in checkpoint.parts.items():
        whole = torch.empty(shapes[part.parameter], device="meta")
        view = part.view(whole)
        # A file may leave out a bias.
        tensor = _lazy(checkpoint.tensors[key], store) if key in checkpoint.tensors else torch.zeros(view.shape)
        if view is whole:
            state[part.parameter] = tensor
            continue
        if part.parameter not in state:
            state[part.parameter] = _empty_like(whole, view, tensor, store)
        part.view(state[part.parameter]).copy_(tensor)
    yield from as_saved(checkpoint.model, state).items()


def _empty_like(whole: Tensor, view: Tensor, part: Tensor, store: Store) -> Tensor:
    """A parameter that takes several of the file's tensors, or one that is transposed."""
    if not isinstance(part, BlockTensor) or view.shape[-1] not in whole.shape[-2:]:
        return torch.empty(whole.shape)
    if view.stride(-1) == 1:
        return BlockTensor.empty(store, whole.shape, part.dtype)
    return BlockTensor.empty(store, whole.mT.shape, part.dtype).mT


def tensors_of_adapter(adapter: Any, model_config: Any, store: Store) -> Iterator[Named]:
    """As vllm-gguf-plugin reads them. It gives a matrix as `qweight_type` and then as `qweight`."""
    is_paired = model_config.hf_text_config.model_type in _PAIRS_NEIGHBOURS
    last_type = QuantType.F32
    for name, data in adapter.prepare_weights(model_config):
        if name.endswith("qweight_type"):
            last_type = QuantType(int(data))
            if not last_type.can_dequantize:
                raise ValueError(f"{name} is {last_type.name}, for which Ferrule has no kernels")
            continue
        if data.dtype not in FLOAT_TYPES and name.endswith("qweight"):
            shape = torch.Size([*data.shape[:-1], width_of(data.shape[-1], last_type)])
            data = BlockTensor.stored(store, shape, last_type, data.detach)
        if is_paired and name.rpartition(".")[0].endswith((".q_proj", ".k_proj")):
            data = data[in_pairs(len(data), model_config.get_head_size()).argsort()]
        yield name.replace("qweight", "weight"), data
