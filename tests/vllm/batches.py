"""What vLLM's runner gives a builder of attention metadata."""

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata


def batch_of(contexts, counts, table, page_size):
    """Request i has `contexts[i]` tokens behind it, and `counts[i]` new ones."""
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    lengths = torch.tensor(contexts).int() + starts.diff()
    slots = [
        table[request, place // page_size] * page_size + place % page_size
        for request, (context, count) in enumerate(zip(contexts, counts, strict=True))
        for place in range(context, context + count)
    ]
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(counts),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.int(),
        slot_mapping=torch.tensor(slots),
        is_prefilling=torch.tensor(contexts) == 0,
    )


def spec_of(layer, config):
    """Of its cache. The method was renamed in vLLM 0.35."""
    if hasattr(layer, "get_kv_cache_config"):
        return getattr(layer.get_kv_cache_config(config), "spec", None)
    return layer.get_kv_cache_spec(config)


def builder_of(layer, name, config):
    return layer.get_attn_backend().get_builder_cls()(spec_of(layer, config), [name], config, torch.device("cpu"))
