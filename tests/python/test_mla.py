"""Latent attention through Python, beside PyTorch in fp64. The conformance suite has the edges of the kernels."""

import math

import pytest
import torch

import ferrule
from oracles import assert_same, relative_error

BOUNDS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def attended(q, k, v, scale, causal=True):
    scores = torch.einsum("qhd,khd->qhk", q.double(), k.double()) * scale
    seen = torch.ones(len(q), len(k), device=q.device).tril(len(k) - len(q) if causal else len(k)).bool()
    scores = scores.masked_fill(~seen[:, None], -math.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1).nan_to_num(), v.double()), scores.logsumexp(-1)


def assert_attended(got, expected):
    assert relative_error(got[0], expected[0]) < BOUNDS[got[0].dtype]
    torch.testing.assert_close(got[1].double(), expected[1], atol=1e-2, rtol=0)


def decoded(q, rows, lengths, scale=0.05):
    parts = [attended(a, b[:, None], b[:, None, :512], scale) for a, b in zip(q, rows.split(lengths), strict=True)]
    return [torch.stack(each) for each in zip(*parts, strict=True)]


def paged(lengths, dtype, device, page_size=16, cache_scale=None):
    """A cache with NaN in its unused slots, its table and lengths, and what was written."""
    columns = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * columns, device=device).view(-1, columns).int()
    slots = (table[..., None] * page_size + torch.arange(page_size, device=device)).flatten(1)
    rows = torch.randn(sum(lengths), 576, device=device).to(dtype)
    cache = torch.full((table.numel(), page_size, 576), math.nan, device=device)
    cache = cache.to(dtype if cache_scale is None else torch.float8_e4m3fn)
    used = torch.cat([each[:length] for each, length in zip(slots, lengths, strict=True)])
    ferrule.mla_write_cache(rows[:, :512], rows[:, 512:], cache, used, cache_scale=cache_scale)
    return (cache, table, torch.tensor(lengths, device=device)), rows


@each_dtype
def test_write_gather_and_decode(target, dtype):
    lengths = [70, 0, 2]
    pages, rows = paged(lengths, dtype, target)
    assert_same(ferrule.mla_gather_cache(*pages, 74), torch.cat([rows, rows[:2] * 0]))
    q = torch.randn(3, 5, 3, 576, device=target).to(dtype).transpose(1, 2)
    got = ferrule.mla_decode(q, *pages, 0.05)
    assert_attended(got, decoded(q, rows, lengths))
    out = got[0].new_empty(3, 5, 3, 512).transpose(1, 2), got[1].new_empty(5, 3, 3).permute(2, 1, 0)
    ferrule.mla_decode(q, *pages, 0.05, plan=ferrule.mla_plan(pages[2]), out=out)
    assert_same(out[0], got[0])
    assert_same(out[1], got[1])


def test_fp8_caches_and_queries(target):
    cache_scale, q_scale = torch.tensor([0.01, 0.02], device=target).split(1)
    pages, rows = paged([50, 9], torch.bfloat16, target, cache_scale=cache_scale)
    held = ferrule.quantize_fp8(rows, cache_scale)[0].float() * cache_scale
    assert_same(ferrule.mla_gather_cache(*pages, 59, cache_scale=cache_scale), held.bfloat16())
    q = ferrule.concat_quantize_fp8(*torch.randn(2, 1, 4, 576, device=target).split([512, 64], -1), q_scale)
    got = ferrule.mla_decode(q, *pages, 0.05, cache_scale=cache_scale, q_scale=q_scale)
    assert got[0].dtype == torch.bfloat16
    assert_attended(got, decoded(q.float() * q_scale, held, [50, 9]))


def test_every_back_end_makes_the_same_plan(target):
    lengths = torch.tensor([0, 1, 64, 65, -3, 2**31 - 1, *range(700)])
    got = ferrule.mla_plan(lengths.to(target))
    with ferrule.use_backend("reference"):
        assert_same(got.cpu(), ferrule.mla_plan(lengths))


@each_dtype
def test_prefill_whole_and_in_chunks(target, dtype):
    q, k, v = torch.randn(300, 2, 512, device=target).to(dtype).split([192, 192, 128], -1)

    def prefill(q, k, v, **options):
        starts = (torch.tensor([0, len(each)], device=target) for each in (q, k))
        return ferrule.mla_prefill(q, k, v, *starts, 0.07, **options)

    expected = attended(q, k, v, 0.07)
    assert_attended(prefill(q, k, v), expected)
    prefix, chunk = prefill(q[260:], k[:260], v[:260], causal=False), prefill(q[260:], k[260:], v[260:])
    merged = ferrule.merge_attention(*prefix, *chunk)
    assert_attended(merged, [each[260:] for each in expected])
    out, lse = torch.empty_like(merged[0]), merged[1].new_empty(2, 40)
    ferrule.compat.merge_attn_states(out, prefix[0], prefix[1].T.contiguous(), chunk[0], chunk[1].T, lse)
    assert_same(out, merged[0])
    assert_same(lse.T, merged[1])


def test_padding_and_empty_parts(target):
    q = torch.ones(3, 1, 8, device=target)
    starts = torch.tensor([0, 2], device=target)
    out, lse = ferrule.mla_prefill(q, q, q, starts, starts, 0.0)
    assert (out[:, 0, 0].tolist(), lse[2].item()) == ([1, 1, 0], -math.inf)
    merged = ferrule.merge_attention(out * math.nan, lse * 0 + math.inf, out, lse, out=(q, lse.clone()))
    assert_same(merged[0][:2], out[:2])
    assert ferrule.mla_prefill(q[:0], q[:0], q[:0], starts[:1], starts[:1], 1.0)[0].shape == (0, 1, 8)


def test_vllm_s_cache_write(target):
    cache = torch.zeros(2, 2, 3, dtype=torch.uint8, device=target)
    rows, slots = torch.tensor([[2.0, -2, 1000]] * 3, device=target), torch.tensor([3, -1], device=target)
    ferrule.compat.concat_and_cache_mla(rows[:, :2], rows[:, 2:], cache, slots, "fp8", rows[0, 0])
    assert cache.flatten().tolist() == [0] * 9 + [0x38, 0xB8, 0x7E]
    floats = cache.float()
    ferrule.compat.concat_and_cache_mla(rows[:, :2], rows[:, 2:], floats, slots, "auto", rows[0, 0])
    assert floats[1, 1].tolist() == [2, -2, 1000]
    with pytest.raises(ValueError, match="kv_cache_dtype must be one of"):
        ferrule.compat.concat_and_cache_mla(rows[:, :2], rows[:, 2:], cache, slots, "fp8_e5m2", rows[0, 0])


@pytest.mark.parametrize("backend", ["cpu", "native"])
@pytest.mark.filterwarnings("ignore:Ferrule runs")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_lens": torch.tensor([33])}, r"seq_lens must be in \[0, 32\]"),
        ({"block_table": torch.tensor([[0, 2]])}, r"block_table must be in \[0, 2\), got 2"),
        ({"block_table": torch.tensor([0, 1])}, "block_table must have 2 dimensions"),
        ({"q": torch.zeros(1, 1, 1, 512)}, r"cache must have shape \[2, 16, 512\]"),
        ({"latent_dim": 600}, "latent_dim"),
        ({"cache_scale": torch.ones(1)}, "cache_scale must be None, since cache is float32"),
        ({"q": torch.zeros(1, 1, 1, 576).to(torch.float8_e4m3fn)}, "q_scale is needed"),
        ({"plan": torch.zeros(2, dtype=torch.long)}, r"plan must have shape \[3\]"),
    ],
)
def test_bad_arguments(backend, change, message):
    pages, _ = paged([20], torch.float32, "cpu")
    arguments = dict(
        zip(("cache", "block_table", "seq_lens"), pages, strict=True), q=torch.zeros(1, 1, 1, 576), scale=1
    )
    with ferrule.use_backend(backend), pytest.raises((ValueError, RuntimeError), match=f"mla_decode: .*{message}"):
        ferrule.mla_decode(**arguments | change)


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_on(device, compiles):
    (cache, table, lengths), rows = paged([20, 3], torch.float32, device)
    starts = torch.tensor([0, 23], device=device)

    def layer(rows):
        ferrule.mla_write_cache(rows[:1, :512], rows[:1, 512:], cache, table[0, :1] * 16)
        keys = (ferrule.mla_gather_cache(cache, table, lengths, len(rows)) + rows)[:, None]
        first = ferrule.mla_prefill(keys, keys, keys[..., :512], starts, starts, 0.01)
        second = ferrule.mla_decode(keys[:2, None], cache, table, lengths, 0.01, plan=ferrule.mla_plan(lengths))
        return ferrule.merge_attention(first[0][:2], first[1][:2], second[0][:, 0], second[1][:, 0])[0]

    expected = layer(rows)
    got = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer)(rows.requires_grad_())
    assert_same(got.detach(), expected)
    with pytest.raises(RuntimeError, match="inference only"):
        got.sum().backward()


@pytest.mark.parametrize(("heads", "is_fp8"), [(16, False), (16, True), (128, False)])
def test_a_graph_follows_new_lengths(cuda, heads, is_fp8):
    cache_scale = torch.full([1], 2.0**-6, device=cuda) if is_fp8 else None
    (cache, table, lengths), _ = paged([9000] * 6, torch.bfloat16, cuda, 64, cache_scale)
    q = torch.randn(6, 2, heads, 576, device=cuda).bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ferrule.mla_decode(q, cache, table, lengths, 0.05, cache_scale=cache_scale)
    for counts in ([9000] * 6, [1, 8999, 0, 70, 4097, 2], [5] * 6):
        lengths.copy_(torch.tensor(counts))
        graph.replay()
        rows = ferrule.mla_gather_cache(cache, table, lengths, sum(counts), cache_scale=cache_scale)
        assert_attended(got, decoded(q, rows, counts))


def test_a_long_prefill(cuda):
    q, k, v = torch.randn(5000, 4, 512, device=cuda).bfloat16().split([192, 192, 128], -1)
    starts = torch.tensor([0, 5000], device=cuda)
    assert_attended(ferrule.mla_prefill(q, k, v, starts, starts, 0.2), attended(q, k, v, 0.2))


def test_a_scalar_or_none_for_a_tensor_is_refused(device):
    q, starts = torch.ones(3, 1, 8, device=device), torch.tensor([0, 3], device=device)
    with pytest.raises((ValueError, RuntimeError), match=r"mla_prefill: q must have 3 dimensions, got shape \[\]"):
        ferrule.mla_prefill(q[0, 0, 0], q, q, starts, starts, 1)
    with pytest.raises((ValueError, RuntimeError), match="merge_attention: out_a must"):
        ferrule.merge_attention(q[0, 0, 0], q[..., 0], q, q[..., 0])
    with pytest.raises((ValueError, RuntimeError), match="mla_prefill: cu_seqlens_k must be a tensor, got None"):
        ferrule.mla_prefill(q, q, q, starts, None, 1, out=(q, q[..., 0]))
