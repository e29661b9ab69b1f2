"""Takes Ferrule's attention into a recording, so that a replay need not return to Python in each layer."""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.attention import attention

from ferrule.vllm.layers.attention import FerruleAttentionImpl, runs_in
from ferrule.vllm.layers.runs import Run

OPS = ("unified_kv_cache_update", "unified_attention_with_output")


def _groups() -> list[tuple[Any, Any, Tensor]] | None:
    """For each group of layers, one layer, their metadata and their slots. None unless each is one run of ours."""
    context = get_forward_context()
    groups = {}
    for name, metadata in context.attn_metadata.items():
        layer = context.no_compile_layers[name]
        impl = getattr(layer, "impl", None)
        if isinstance(impl, FerruleAttentionImpl) and id(metadata) not in groups:
            if not (impl.is_ours and metadata.causal and len(runs_in(metadata)) == 1):
                return None
            groups[id(metadata)] = layer, metadata, context.slot_mapping[name]
    return list(groups.values()) or None


def step_tensors() -> tuple[Any, list[Tensor]]:
    """What tells this step's recording from others, and the tensors to give it."""
    key: list[Any] = []
    tensors: list[Tensor] = []
    for layer, metadata, slots in _groups() or ():
        (run,) = runs_in(metadata)
        key += run.tokens.stop, run.block_table.shape, slots.shape, layer.kv_cache.data_ptr()
        tensors += run.block_table, run.seq_lens, slots
    return tuple(key), tensors


class RecordedAttention:
    """A copy of the forward context, in which our layers' metadata is in fixed buffers."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self._context = copy.copy(context := get_forward_context())
        self._context.attn_metadata, self._context.slot_mapping = {}, {}
        for _, metadata, slots in _groups() or ():
            (run,), fixed = runs_in(metadata), copy.copy(metadata)
            table, lengths, fixed_slots = (each.clone() for each in (run.block_table, run.seq_lens, slots))
            self.buffers += table, lengths, fixed_slots
            fixed.ferrule_runs = [Run(run.tokens, table, lengths)]
            for name in (name for name, each in context.attn_metadata.items() if each is metadata):
                self._context.attn_metadata[name], self._context.slot_mapping[name] = fixed, fixed_slots
        self._bodies = {getattr(torch.ops.vllm, name): getattr(attention, name) for name in OPS}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the body of vLLM's op, whose own ops are then recorded, if it is for one of our layers."""
        if self.buffers and (body := self._bodies.get(func)) is not None:
            names = (getattr(each, "value", each) for each in args if not isinstance(each, Tensor))
            if any(isinstance(name, str) and name in self._context.attn_metadata for name in names):
                with override_forward_context(self._context):
                    return body(*args, **kwargs)
        return func(*args, **kwargs)
