"""Sparse latent attention and its indexer through Python. The conformance suite has the edges of the kernels."""

import math

import pytest
import torch

import ferrule
from oracles import assert_same, relative_error

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
each_cache = pytest.mark.parametrize(("dtype", "held"), [(F32, F32), (BF16, BF16), (BF16, FP8)], ids=str)


def assert_attended(got, q, rows, slots, scale):
    keys = rows.double().flatten(0, 1)[slots.clamp(min=0)]
    scores = (q.double() @ keys.mT * scale).masked_fill(slots[:, None] < 0, -math.inf)
    assert relative_error(got[0], scores.softmax(-1).nan_to_num() @ keys[..., :512]) < (
        1e-4 if q.dtype == F32 else 1e-2
    )
    torch.testing.assert_close(got[1].double(), scores.logsumexp(-1), atol=1e-2, rtol=0)


def best_slots(q, weights, cache, table, lengths, top_k):
    slots = torch.full((*q.shape[:2], top_k), -1, dtype=torch.int32)
    for i, length in enumerate(lengths.tolist()):
        own = (table[i, :, None] * cache.shape[1] + torch.arange(cache.shape[1], device=q.device)).flatten()
        products = q[i].double() @ cache.double().flatten(0, 1)[own].T
        for token, scores in enumerate(torch.einsum("sh,shk->sk", weights[i].double(), products.relu())):
            seen = scores[: max(length - q.shape[1] + 1 + token, 0)]
            best = seen.argsort(descending=True, stable=True)[:top_k].sort().values
            slots[i, token, : len(best)] = own[best]
    return slots.to(q.device)


def whole_numbers(device, dtype, *shape):
    """Their scores are exact, so every back end chooses alike."""
    return torch.randint(-3, 4, shape, device=device).float().to(dtype)


@each_cache
def test_negative_slots_are_skipped_wherever_they_stand(target, dtype, held):
    cache, q = torch.randn(9, 16, 576, device=target).to(held), torch.randn(4, 20, 576, device=target).to(dtype)
    slots = torch.randint(-40, 144, (4, 100), device=target)
    slots[1], slots[2, :-1] = -1, -1
    scale = torch.full([1], 0.5, device=target) if held == FP8 else None
    got = ferrule.mla_sparse(q, cache, slots, 0.05, cache_scale=scale)
    assert_attended(got, q, cache.float() * (1 if scale is None else scale), slots, 0.05)
    out = got[0].new_empty(20, 4, 512).transpose(0, 1), torch.empty_like(got[1])
    ferrule.mla_sparse(q, cache, slots.int(), 0.05, cache_scale=scale, out=out)
    assert_same(out[0], got[0])
    assert_same(out[1], got[1])


@each_cache
def test_the_indexer_keeps_each_query_s_best_keys(target, dtype, held):
    q, weights = whole_numbers(target, dtype, 3, 4, 5, 32), whole_numbers(target, F32, 3, 4, 5)
    pages = whole_numbers(target, held, 30, 8, 32), torch.randperm(30, device=target).view(3, 10)
    lengths = torch.tensor([77, 2, 14], device=target)
    scale = torch.full([1], 0.25, device=target) if held == FP8 else None
    got = ferrule.mla_indexer(q, weights, *pages, lengths, 12, cache_scale=scale)
    assert_same(got, best_slots(q, weights, *pages, lengths, 12))


@pytest.mark.parametrize("held", [BF16, FP8], ids=str)
def test_deepseek_s_sizes_in_a_graph_that_follows_new_lengths(cuda, held):
    q, weights = whole_numbers(cuda, BF16, 3, 50, 64, 128), whole_numbers(cuda, BF16, 3, 50, 64)
    keys, table = whole_numbers(cuda, held, 420, 64, 128), torch.randperm(420, device=cuda).view(3, 140)
    cache, heads = torch.randn(420, 64, 576, device=cuda).to(held), torch.randn(150, 128, 576, device=cuda).bfloat16()
    lengths, scale = torch.zeros(3, dtype=torch.int32, device=cuda), torch.ones(1, device=cuda) if held == FP8 else None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = ferrule.mla_indexer(q, weights, keys, table, lengths, 2048, cache_scale=scale)
        got = ferrule.mla_sparse(heads, cache, slots.flatten(0, 1), 0.05, cache_scale=scale)
    for counts in ([8960] * 3, [20, 2070, 5000]):
        lengths.copy_(torch.tensor(counts))
        graph.replay()
        assert_same(slots, best_slots(q, weights, keys, table, lengths, 2048))
        assert_attended(got, heads, cache, slots.flatten(0, 1), 0.05)


@pytest.mark.parametrize("backend", ["cpu", "native"])
@pytest.mark.filterwarnings("ignore:Ferrule runs")
def test_bad_arguments(backend):
    q, cache, table = torch.ones(1, 2, 576), torch.ones(2, 4, 576), torch.tensor([[0, 8]])
    with ferrule.use_backend(backend):
        with pytest.raises((ValueError, RuntimeError), match="mla_sparse: slots must be below 8, got 8"):
            ferrule.mla_sparse(q, cache, table, 1.0)
        with pytest.raises((ValueError, RuntimeError), match="mla_sparse: slots must have"):
            ferrule.mla_sparse(q, cache, table[0], 1.0)
        index = q[None, ..., :16], q[None, ..., 0], cache[..., :16], table, torch.tensor([5])
        with pytest.raises((ValueError, RuntimeError), match=r"mla_indexer: block_table must be in \[0, 2\), got 8"):
            ferrule.mla_indexer(*index, 2)
        with pytest.raises((ValueError, RuntimeError), match="mla_indexer: top_k must"):
            ferrule.mla_indexer(*index, -1)
