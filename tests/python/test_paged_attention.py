"""Paged attention through Python, beside PyTorch in fp64. The conformance suite has the edges of the kernels."""

import math

import pytest
import torch

import ferrule
from oracles import assert_same, relative_error

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def attended(q, k, v, window=math.inf, softcap=None, sinks=None):
    """One sequence, with its tokens first."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / math.sqrt(q.shape[2])
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    ages = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    scores = scores.masked_fill((ages < 0) | (ages >= window), -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp().nan_to_num(), v)


class Caches:
    """Shuffled pages of 16 tokens with NaN in their unused slots, and the values that they stand for."""

    def __init__(self, lengths, key_heads, size, dtype, held, device):
        self.table = torch.randperm(len(lengths) * (max(lengths) // 16 + 1), device=device).view(len(lengths), -1)
        slots = (self.table[..., None] * 16 + torch.arange(16, device=device)).flatten(1)
        slots = [each[:length] for each, length in zip(slots, lengths, strict=True)]
        self.pages = torch.full((2, self.table.numel(), 16, key_heads, size), math.nan, device=device).to(held)
        factors = torch.tensor([2.0**-5, 2.0**-6] if held == FP8 else [1.0, 1.0], device=device)
        self.scales = {"key_scale": factors[0], "value_scale": factors[1]} if held == FP8 else {}
        new = torch.randn(2, sum(lengths), key_heads, size, device=device).to(dtype)
        ferrule.paged_write_cache(*new, *self.pages, torch.cat(slots), **self.scales)
        self.rows = [self.pages.float().flatten(1, 2)[:, each] * factors.view(2, 1, 1, 1) for each in slots]
        assert relative_error(torch.cat(self.rows, 1), new) <= (0.04 if held == FP8 else 0)

    def attend(self, q, lengths, **options):
        return ferrule.paged_attention(q, *self.pages, self.table, lengths, **self.scales, **options)

    def expected(self, q, lengths, **options):
        each = zip(q, self.rows, lengths.tolist(), strict=True)
        return torch.stack([attended(own, *rows[:, :length], **options) for own, rows, length in each])


@pytest.mark.parametrize(("dtype", "held"), [(F32, F32), (BF16, BF16), (BF16, FP8)], ids=str)
@pytest.mark.parametrize("has_options", [False, True])
def test_a_ragged_batch_with_drafts(target, dtype, held, has_options):
    counts = [300, 0, 2, 33]
    caches, lengths = Caches(counts, 2, 64, dtype, held, target), torch.tensor(counts, device=target)
    q = torch.randn(4, 8, 3, 64, device=target).to(dtype).transpose(1, 2)
    options = {"window": 20, "softcap": 1.5, "sinks": torch.randn(8, device=target)} if has_options else {}
    got = caches.attend(q, lengths, **options)
    assert relative_error(got, caches.expected(q, lengths, **options)) < (1e-5 if dtype == F32 else 1e-2)
    assert_same(caches.attend(q, lengths, out=torch.empty_like(q), **options), got)


@pytest.mark.parametrize(("held", "window"), [(BF16, None), (FP8, None), (BF16, 1000)], ids=str)
def test_a_graph_follows_new_lengths(cuda, held, window):
    caches, q = Caches([9000] * 6, 8, 128, BF16, held, cuda), torch.randn(6, 2, 32, 128, device=cuda).bfloat16()
    lengths, graph = torch.zeros(6, dtype=torch.int32, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = caches.attend(q, lengths, window=window)
    for counts in ([9000] * 6, [1, 8999, 0, 70, 4097, 2], [5] * 6):
        lengths.copy_(torch.tensor(counts))
        graph.replay()
        assert relative_error(got, caches.expected(q, lengths, window=window or math.inf)) < 1e-2


@pytest.mark.parametrize("backend", ["cpu", "native"])
@pytest.mark.filterwarnings("ignore:Ferrule runs")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_lens": torch.tensor([33])}, r"seq_lens must be in \[0, 32\]"),
        ({"block_table": torch.tensor([[0, 2]])}, r"block_table must be in \[0, 2\), got 2"),
        ({"q": torch.zeros(1, 1, 3, 8)}, "a divisor of q.s 3 heads"),
        ({"value_cache": torch.zeros(2, 16, 1, 8)}, "value_cache must have shape"),
        ({"key_scale": torch.ones(1)}, "key_scale must be None"),
        ({"window": 0}, "window must"),
    ],
)
def test_bad_arguments(backend, change, message):
    arguments = dict.fromkeys(("key_cache", "value_cache"), torch.zeros(2, 16, 2, 8))
    arguments |= {"q": torch.zeros(1, 1, 4, 8), "block_table": torch.tensor([[0, 1]]), "seq_lens": torch.tensor([20])}
    with ferrule.use_backend(backend), pytest.raises((ValueError, RuntimeError), match=f"paged_attention: .*{message}"):
        ferrule.paged_attention(**arguments | change)
