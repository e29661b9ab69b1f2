"""Steps through one of vLLM's models as its runner does, with no scheduler and none of vLLM's compiled ops."""

from types import SimpleNamespace

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model

from batches import batch_of, builder_of, spec_of

PAGE, REQUESTS, PAGES_EACH = 16, 3, 8
# With these, vLLM's layers take their formulas in PyTorch ops.
NATIVE = {"compilation_config": {"custom_ops": ["none"]}, "enable_prefix_caching": False, "block_size": PAGE}


def _cache_for(layer, spec):
    pages = 1 + REQUESTS * PAGES_EACH
    if hasattr(spec, "shapes"):
        return [torch.zeros(pages, *shape, dtype=dtype) for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    is_grouped = isinstance(layer, Attention)
    shape = (spec.num_kv_heads, PAGE, 2 * spec.head_size) if is_grouped else (PAGE, spec.head_size)
    return torch.full((pages, *shape), 127 if spec.dtype.itemsize == 1 else torch.nan, dtype=spec.dtype)


class Runner:
    def __init__(self, config):
        self.config, self.model = config, get_model(vllm_config=config)
        layers = config.compilation_config.static_forward_context
        self.layers = {name: each for name, each in layers.items() if isinstance(each, AttentionLayerBase)}
        for layer in self.layers.values():
            shared = getattr(layer, "kv_sharing_target_layer_name", None)
            layer.kv_cache = layers[shared].kv_cache if shared else _cache_for(layer, spec_of(layer, config))
        self.table = torch.randperm(REQUESTS * PAGES_EACH).view(REQUESTS, -1) + 1
        self.restart()

    def restart(self):
        self.done = [0] * REQUESTS

    def _metadata(self, name, layer, batch):
        table = batch.block_table_tensor[:, : 1 if isinstance(layer.kv_cache, list) else None]
        return builder_of(layer, name, self.config).build(0, batch.replace(block_table_tensor=table))

    def step(self, ids, counts):
        """The logits of request i's next `counts[i]` tokens, from `ids[i]`."""
        contexts = self.done[: len(counts)]
        places = [torch.arange(context, context + count) for context, count in zip(contexts, counts, strict=True)]
        batch = batch_of(contexts, counts, self.table[: len(counts)], PAGE)
        # vLLM's builder for grouped attention on the CPU calls a compiled op.
        fields = {"query_start_loc": batch.query_start_loc, "seq_lens": batch.seq_lens, "causal": True}
        grouped = SimpleNamespace(block_table=batch.block_table_tensor, **fields)
        metadata = {
            name: grouped if isinstance(layer, Attention) else self._metadata(name, layer, batch)
            for name, layer in self.layers.items()
        }
        tokens = torch.cat([ids[request, some] for request, some in enumerate(places)])
        with set_forward_context(metadata, self.config, slot_mapping=dict.fromkeys(metadata, batch.slot_mapping)):
            hidden = self.model(input_ids=tokens, positions=torch.cat(places))
        self.done[: len(counts)] = batch.seq_lens.tolist()
        return self.model.compute_logits(hidden).float().split(counts)

    def logits(self, ids, steps):
        """For each request, those of all steps."""
        self.restart()
        parts = [self.step(ids, counts) for counts in steps]
        return [
            torch.cat([each[request] for each in parts if request < len(each)]) for request in range(len(parts[-1]))
        ]
