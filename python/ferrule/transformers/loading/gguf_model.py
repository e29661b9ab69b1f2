"""Builds a Transformers model from a GGUF file, with its matrices still quantised."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ferrule.gguf.checkpoint import Checkpoint, CheckpointTensor, as_checkpoint, mtp_checkpoint
from ferrule.gguf.reader import GgufFile
from ferrule.gguf.tokenizer import end_token_ids, special_token_id
from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import dequantize
from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantType
from ferrule.transformers.loading.offload import experts_for_cpu, is_within, keep_on_cpu
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.precision import dtype_of_tensor
from ferrule.transformers.loading.sampling import FileGenerationConfig, ignored_sampling_keys, sampling_fields
from ferrule.transformers.modules.experts import ExpertMatrices, Experts, uses_interface
from ferrule.transformers.modules.mtp import MtpBlock
from ferrule.transformers.modules.quantized import (
    QuantizedMatrix,
    SharedWeight,
    TiledLinear,
    make_quantized,
    packed_bytes,
    quantize_matrix,
)
from ferrule.transformers.packed_methods import is_quantized


def _empty_model(file: GgufFile, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Transformers' own modules, on the meta device."""
    vocabulary = checkpoint.config["vocab_size"]
    token_ids: dict[str, Any] = {
        "bos_token_id": special_token_id(file.metadata, "bos", vocabulary),
        "eos_token_id": special_token_id(file.metadata, "eos", vocabulary),
        "pad_token_id": special_token_id(file.metadata, "padding", vocabulary),
    }
    try:
        config = AutoConfig.for_model(checkpoint.model_type, **checkpoint.config, **token_ids)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    except Exception as error:  # Transformers has error classes of its own.
        raise ValueError(f"Transformers refuses its hyperparameters: {error}") from error
    token_ids["eos_token_id"] = end_token_ids(file.metadata, vocabulary) or None
    model.generation_config = FileGenerationConfig(**token_ids, **sampling_fields(file.metadata, vocabulary))
    return model


def _split_experts(model: Any) -> None:
    """A file has a stack for each projection, and each may have a type of its own."""
    for path, module in list(model.named_modules()):
        if uses_interface(module):
            model.set_submodule(path, Experts(module))


def _drop_absent_biases(model: Any, checkpoint: Checkpoint) -> list[str]:
    """Returns the paths of their modules."""
    keys = [key for key, _ in model.named_parameters() if key.endswith(".bias") and key not in checkpoint.tensors]
    paths = [key.removesuffix(".bias") for key in keys]
    for path in paths:
        model.get_submodule(path).bias = None
    return paths


def _packed(data: Tensor, qtype: QuantType, placement: Placement) -> PackedWeight | None:
    """None for a matrix that PyTorch can hold as it is, at no greater size."""
    if data.is_floating_point():
        if placement.quantize and (packed := quantize_matrix(data, placement.quantize, placement.device)):
            return packed
        if placement.dtype.itemsize <= data.dtype.itemsize:
            return None
    return pack(data.to(placement.device), qtype)


def _loaded_bytes(tensor: CheckpointTensor, placement: Placement) -> int:
    is_quantized_now = placement.quantize is not None and tensor.qtype.block_size == 1
    return packed_bytes(tensor.shape, placement.quantize, tensor.nbytes) if is_quantized_now else tensor.nbytes


def _fill(model: Any, key: str, tensor: CheckpointTensor, placement: Placement) -> None:
    data, qtype = tensor.read(), tensor.qtype
    path, _, kind = key.rpartition(".")
    module = model.get_submodule(path)
    if data.dim() == 3 and not isinstance(module, nn.Conv1d):
        matrices = _packed(data, qtype, placement) or pack(data.to(placement.device), qtype)
        model.set_submodule(path, ExpertMatrices(SharedWeight(matrices), dtype=placement.dtype))
        return
    if isinstance(module, nn.Linear | nn.Embedding) and data.dim() == 2 and (packed := _packed(data, qtype, placement)):
        quantized = make_quantized(module, SharedWeight(packed), placement.dtype)
        model.set_submodule(path, quantized if tensor.tiling is None else TiledLinear(quantized, *tensor.tiling))
        return
    empty = getattr(module, kind)
    dtype = torch.float32 if empty.dtype == torch.float32 else dtype_of_tensor(model, key, placement.dtype)
    values = dequantize(data, qtype, dtype).to(placement.device)
    setattr(module, kind, nn.Parameter(values, requires_grad=False) if isinstance(empty, nn.Parameter) else values)


def _tie_output(model: Any, dtype: torch.dtype) -> None:
    embedding = model.model.embed_tokens
    if isinstance(embedding, QuantizedMatrix):
        model.lm_head = make_quantized(model.lm_head, embedding.shared, dtype)
    else:
        model.lm_head.weight = embedding.weight


def _rebuild_buffers(model: Any) -> None:
    decoder = model.model
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config)
    if hasattr(decoder.embed_tokens, "embed_scale"):
        decoder.embed_tokens.embed_scale = torch.tensor(decoder.embed_tokens.scalar_embed_scale)


def _add_zero_biases(model: Any, paths: list[str]) -> None:
    """A checkpoint that is saved from the model must have each bias that its config asks for."""
    for layer in map(model.get_submodule, paths):
        layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features), requires_grad=False)


def build_model(file: GgufFile, placement: Placement, progress: Progress) -> Any:
    checkpoint = as_checkpoint(file)
    if ignored := checkpoint.unread_keys + ignored_sampling_keys(file.metadata):
        warnings.warn(f"{file.paths[0]} has settings that Ferrule ignores: {ignored!r:.400}", stacklevel=1)
    model = _empty_model(file, checkpoint, placement.dtype)
    sizes = {key: _loaded_bytes(tensor, placement) for key, tensor in checkpoint.tensors.items()}
    on_cpu = experts_for_cpu(model, sizes, placement)
    _split_experts(model)
    unbiased = _drop_absent_biases(model, checkpoint)
    total = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    done = 0
    # A tensor is in memory twice while it is packed, so the largest go first, while the most memory is free.
    for key, tensor in sorted(checkpoint.tensors.items(), key=lambda item: -item[1].nbytes):
        _fill(
            model, key, tensor, replace(placement, device=torch.device("cpu")) if is_within(key, on_cpu) else placement
        )
        done += tensor.nbytes
        progress("loading", done, total)
    if model.config.tie_word_embeddings:
        _tie_output(model, placement.dtype)
    _rebuild_buffers(model)
    if not is_quantized(model):
        _add_zero_biases(model, unbiased)
    keep_on_cpu(model, on_cpu)
    return model.to(placement.device).eval()


def build_mtp_block(file: GgufFile, placement: Placement) -> MtpBlock | None:
    if (checkpoint := mtp_checkpoint(file)) is None:
        return None
    block = MtpBlock(_empty_model(file, checkpoint, placement.dtype).model)
    _split_experts(block)
    _drop_absent_biases(block, checkpoint)
    for key, tensor in checkpoint.tensors.items():
        _fill(block, key, tensor, placement)
    _rebuild_buffers(block)
    return block.to(placement.device)


def build_original_model(file: GgufFile, dtype: torch.dtype) -> Any:
    """Transformers' own modules, with the file's weights dequantised."""
    checkpoint = as_checkpoint(file)
    skeleton = _empty_model(file, checkpoint, dtype)
    state = {
        key: each.dequantize().to(dtype_of_tensor(skeleton, key, dtype)) for key, each in checkpoint.tensors.items()
    }
    for stem in [key.removesuffix("up_proj.weight") for key in state if key.endswith(".experts.up_proj.weight")]:
        gate, up, down = (state.pop(f"{stem}{part}_proj.weight") for part in ("gate", "up", "down"))
        state |= {f"{stem}gate_up_proj": torch.cat([gate, up], 1), f"{stem}down_proj": down}
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, dtype=dtype)
