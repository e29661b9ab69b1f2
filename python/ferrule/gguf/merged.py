"""A GGUF file may hold matrices that share an input as one tensor, with their rows end to end."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from ferrule.gguf.reader import GgufTensor
from ferrule.gguf.scaled import ScaledTensor

_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def narrowed(whole: GgufTensor, axis: int, start: int, length: int) -> GgufTensor:
    shape = torch.Size([*whole.shape[:axis], length, *whole.shape[axis + 1 :]])
    part = replace(whole, shape=shape, data=whole.data.narrow(axis, start, length))
    return replace(part, scale=part.scale.narrow(axis, start, length)) if isinstance(part, ScaledTensor) else part


def _split(whole: GgufTensor, shapes: Mapping[str, torch.Size]) -> Iterator[GgufTensor]:
    first = next(iter(shapes.values()))
    axis = max(len(first) - 2, 0)
    rows = [shape[axis] for shape in shapes.values()]
    expected = [*first[:axis], sum(rows), *first[axis + 1 :]]
    if list(whole.shape) != expected:
        raise ValueError(f"tensor {whole.name} must have shape {expected}, got {list(whole.shape)}")
    if len(first) == 1 and whole.qtype.block_size > 1:
        raise ValueError(f"tensor {whole.name} must hold floats, got {whole.qtype.name}")
    start = 0
    for name, shape in shapes.items():
        yield replace(narrowed(whole, axis, start, shape[axis]), name=name)
        start += shape[axis]


def split_merged(tensors: Mapping[str, GgufTensor], wanted: Mapping[str, torch.Size]) -> dict[str, GgufTensor]:
    """With a merged tensor as views of its parts, where the model wants those and the file lacks them."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        kind = name.rpartition(".")[0].rpartition(".")[2]
        parts = [name.replace(kind, part) for part in _PARTS.get(kind, ())]
        if parts and all(part in wanted and part not in tensors for part in parts):
            del result[name]
            result |= {part.name: part for part in _split(tensor, {part: wanted[part] for part in parts})}
    return result
