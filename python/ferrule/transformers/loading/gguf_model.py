"""Builds a Transformers model from a GGUF file, with its matrices still quantised."""

import warnings
from typing import Any

import torch

from ferrule.gguf.checkpoint import CheckpointTensor
from ferrule.gguf.reader import GgufFile
from ferrule.gguf.tokenizer import end_token_ids
from ferrule.ops.packed import pack
from ferrule.ops.quant import dequantize
from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantType, row_bytes_of
from ferrule.transformers.loading.assemble import Assembly
from ferrule.transformers.loading.gguf_checkpoint import Checkpoint, as_checkpoint, mtp_checkpoint
from ferrule.transformers.loading.offload import experts_for_cpu, is_within, keep_on_cpu
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.sampling import FileGenerationConfig, ignored_sampling_keys, sampling_fields
from ferrule.transformers.modules.mtp import MtpBlock
from ferrule.transformers.modules.quantized import SharedWeight
from ferrule.transformers.quantize.packing import pack_matrix
from ferrule.transformers.quantize.plan import plan_types


def _set_generation_config(model: Any, file: GgufFile) -> None:
    text = model.config.get_text_config()
    ids = {name: getattr(text, name) for name in ("bos_token_id", "pad_token_id")}
    ids["eos_token_id"] = end_token_ids(file.metadata, text.vocab_size) or None
    model.generation_config = FileGenerationConfig(**ids, **sampling_fields(file.metadata, text.vocab_size))


class _Reader:
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._checkpoint, self._placement = checkpoint, placement
        self._assembly = Assembly(checkpoint.model, checkpoint.targets, placement.dtype)
        self._targets = {each.key(name): each for each in checkpoint.targets for name in each.parts}
        planned = plan_types(checkpoint.model, placement.quantize) if placement.quantize else []
        self._planned = {each.key(name): (each, name) for each in planned for name in each.parts}

    def _new_type(self, key: str, tensor: CheckpointTensor) -> QuantType | None:
        """Only floats are quantised."""
        if key not in self._planned or any(part.qtype.block_size > 1 for part in tensor.parts):
            return None
        target, name = self._planned[key]
        return target.types[name]

    def loaded_bytes(self, key: str, tensor: CheckpointTensor) -> int:
        qtype = self._new_type(key, tensor)
        return tensor.nbytes if qtype is None else row_bytes_of(tensor.shape.numel(), qtype)

    def _read(self, key: str, tensor: CheckpointTensor, device: torch.device) -> None:
        assembly, target = self._assembly, self._targets.get(key)
        if self._new_type(key, tensor):
            assembly.packed[key] = pack_matrix(*self._planned[key], tensor.read().to(device))
        elif target is None and tensor.tiling is not None:
            assembly.floats[key] = tensor.dequantize().to(device, assembly.dtype_of(key))
        elif target is None:
            assembly.floats[key] = dequantize(tensor.read(), tensor.qtype, assembly.dtype_of(key)).to(device)
        elif tensor.is_mixed:
            assembly.joined[key] = (
                [pack(each.read().to(device), each.qtype) for each in tensor.parts],
                tensor.row_order(),
            )
        # Floats stay with PyTorch if it can hold them at no greater size.
        elif (
            target.packed_class
            or tensor.qtype.block_size > 1
            or tensor.qtype.block_bytes < self._placement.dtype.itemsize
        ):
            assembly.packed[key] = SharedWeight(pack(tensor.read().to(device), tensor.qtype))
            assembly.tilings |= {key: tensor.tiling} if tensor.tiling else {}
        else:
            values = dequantize(tensor.read(), tensor.qtype, assembly.dtype_of(key)).to(device)
            assembly.floats[key] = target.parts[""].view(values).contiguous()

    def fill(self, on_cpu: list[str], progress: Progress) -> None:
        tensors, model = self._checkpoint.tensors, self._checkpoint.model
        total, done = sum(tensor.nbytes for tensor in tensors.values()), 0
        # A tensor is in memory twice while it is packed, so the largest go first, while the most memory is free.
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].nbytes):
            self._read(key, tensor, torch.device("cpu") if is_within(key, on_cpu) else self._placement.device)
            done += tensor.nbytes
            progress("loading", done, total)
        self._assembly.finish(getattr(model, "all_tied_weights_keys", {}))


def build_model(file: GgufFile, placement: Placement, progress: Progress, mmproj: GgufFile | None = None) -> Any:
    checkpoint = as_checkpoint(file, placement.dtype, mmproj)
    if ignored := checkpoint.unread_keys + ignored_sampling_keys(file.metadata):
        warnings.warn(f"{file.paths[0]} has settings that Ferrule ignores: {ignored!r:.400}", stacklevel=1)
    model, reader = checkpoint.model, _Reader(checkpoint, placement)
    _set_generation_config(model, file)
    sizes = {key: reader.loaded_bytes(key, tensor) for key, tensor in checkpoint.tensors.items()}
    on_cpu = experts_for_cpu(model, sizes, placement)
    reader.fill(on_cpu, progress)
    keep_on_cpu(model, on_cpu)
    return model.to(placement.device).eval()


def build_mtp_block(file: GgufFile, placement: Placement) -> MtpBlock | None:
    if (checkpoint := mtp_checkpoint(file, placement.dtype)) is None:
        return None
    _Reader(checkpoint, placement).fill([], lambda *_: None)
    return checkpoint.model.to(placement.device)


def build_original_model(file: GgufFile, dtype: torch.dtype) -> Any:
    """Transformers' own modules, with the file's weights dequantised."""
    checkpoint = as_checkpoint(file, dtype)
    model = checkpoint.model
    assembly, empty = Assembly(model, [], dtype), model.state_dict()
    for key, tensor in checkpoint.tensors.items():
        name, view = checkpoint.parts[key].parameter, checkpoint.parts[key].view
        if name not in assembly.floats:
            assembly.floats[name] = torch.zeros(empty[name].shape, dtype=assembly.dtype_of(name))
        view(assembly.floats[name]).copy_(tensor.dequantize())
    assembly.finish(model.all_tied_weights_keys)
    return model.eval()
