"""Within `batch_invariant`, a token or a sequence gets the bits that it gets alone."""

import itertools
import threading

import pytest
import torch

import ferrule
import oracles
from ferrule.bench.kernels.weights import random_weight
from ferrule.runtime.backends import chosen_backend, is_batch_invariant
from oracles import relative_error
from tiny_models import original_model

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def device(target):
    if chosen_backend().startswith(("native", "reference")):
        pytest.skip("the fallback is PyTorch's, and the reference has no batches")
    with ferrule.batch_invariant():
        yield target


def randn(device, dtype, *shape):
    return torch.randn(*shape).to(device, dtype)


def starts(device, lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def assert_rows_alone(function, *tensors):
    """Some run of rows reaches each kernel that the default would choose."""
    whole = function(*tensors)
    for first, count in ((0, 1), (-1, 1), (3, 2), (5, 9), (2, 17), (1, 40), (7, 130)):
        some = slice(first, first + count or None)
        assert torch.equal(function(*(each[some] for each in tensors)), whole[some]), (first, count)
    return whole


@pytest.mark.parametrize(("qtype", "dtype"), [("Q4_K", BF16), ("Q6_K", F32), ("Q8_0", F16), ("IQ2_XS", BF16)])
def test_quantised_products(device, qtype, dtype):
    rows, width, tokens = (1000, 4352, 1100) if device == "cuda" else (40, 1280, 150)
    qtype = ferrule.QuantType[qtype]
    weight, x = random_weight(qtype, rows, width, torch.device(device)), randn(device, dtype, tokens, width)
    packed = ferrule.pack(weight, qtype)
    y = assert_rows_alone(lambda some: ferrule.quantized_matmul(some, packed, qtype), x)
    assert relative_error(y, x.double().cpu() @ oracles.dequantize(weight.cpu(), qtype).double().T) < 0.01


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("width", [1280, 333])
def test_float_products(device, dtype, width):
    x, weight = randn(device, dtype, 150, width), randn(device, dtype, 70, width)
    y = assert_rows_alone(lambda some: ferrule.linear(some, weight), x)
    assert relative_error(y, x.double().cpu() @ weight.double().cpu().T) < 0.004


@pytest.mark.parametrize("qtype", ["Q4_K", "BF16"])
def test_experts(device, qtype):
    weight = ferrule.quantize(randn(device, F32, 4, 40, 1280), qtype)
    x, ids = randn(device, BF16, 150, 1280), torch.randint(-1, 4, (150, 2), device=device)
    assert_rows_alone(lambda some, chosen: ferrule.quantized_moe(some, weight, qtype, chosen), x, ids)


def test_a_recording_keeps_the_setting_through_its_passes(device):
    weight = ferrule.quantize(randn(device, F32, 256, 1280), "q4_k")
    x = randn(device, BF16, 40, 1280)

    def layer(rows):
        return ferrule.activation(ferrule.quantized_matmul(ferrule.rms_norm(rows, None), weight, "q4_k"), "silu")

    expected = layer(x)[:1]
    with ferrule.record() as recording:
        y = layer(x[:1])
    with ferrule.batch_invariant(False):
        recording.optimize(inputs=[x], outputs=[y])
        recording.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("queries", [1, 4, 20])
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 64), (F32, 40)])
def test_attention(device, queries, dtype, size):
    lengths = torch.tensor([1500, 20, 700, 257, 1499, 64, 300, 1025, 256], device=device)
    q = randn(device, dtype, len(lengths), queries, 8, size)
    k, v = randn(device, dtype, 2, len(lengths), 2, 1500, size)
    whole = ferrule.attention(q, k, v, lengths)
    with ferrule.batch_invariant(False):
        assert relative_error(whole, ferrule.attention(q, k, v, lengths).cpu()) < 0.004
    for i, length in enumerate(lengths.tolist()):
        one = slice(i, i + 1)
        assert torch.equal(ferrule.attention(q[one], k[one, :, :length], v[one, :, :length]), whole[one])
    if queries <= 8:
        assert torch.equal(ferrule.attention(q[:, :1], k, v, lengths - queries + 1), whole[:, :1])


@pytest.mark.parametrize(("heads", "latent", "dtype"), [(16, 512, BF16), (32, 512, BF16), (4, 64, BF16), (4, 64, F32)])
def test_latent_decode(device, heads, latent, dtype):
    # The long sequences have the most parts that there can be.
    long = 20000 if device == "cuda" else 6500 if latent < 512 else 600
    lengths = torch.tensor([long, 1, 0, 256, 257, long - 300, 700, 1200], dtype=torch.int32, device=device)
    cache = randn(device, dtype, 50, 64, latent + 64)
    table = torch.randint(50, (len(lengths), 320), dtype=torch.int32, device=device)
    q = randn(device, dtype, len(lengths), 1, heads, latent + 64)

    def attend(some):
        return ferrule.mla_decode(q[some], cache, table[some], lengths[some], 0.05, latent_dim=latent)

    whole = attend(slice(None))
    with ferrule.batch_invariant(False):
        out, lse = attend(slice(None))
    assert relative_error(whole[0], out.cpu()) < 0.01
    torch.testing.assert_close(whole[1], lse, rtol=0, atol=1e-3)
    for some in (slice(0, 1), slice(1, 5), slice(5, 6), slice(6, 8)):
        assert all(torch.equal(part, each[some]) for part, each in zip(attend(some), whole, strict=True))


@pytest.mark.parametrize(("queries", "window"), [(1, None), (3, 900)])
def test_paged_attention(device, queries, window):
    lengths = torch.tensor([5000, 3, 0, 256, 257, 4700, 700, 1200], device=device)
    caches, table = randn(device, BF16, 2, 50, 16, 2, 64), torch.randint(50, (len(lengths), 320), device=device)
    q = randn(device, BF16, len(lengths), queries, 8, 64)

    def attend(some):
        return ferrule.paged_attention(q[some], *caches, table[some], lengths[some], window=window)

    whole = attend(slice(None))
    with ferrule.batch_invariant(False):
        assert relative_error(whole, attend(slice(None)).cpu()) < 0.01
    for some in (slice(0, 1), slice(1, 5), slice(5, 6), slice(6, 8)):
        assert torch.equal(attend(some), whole[some])


def test_sparse_attention(device):
    cache, slots = randn(device, BF16, 50, 16, 576), torch.randint(-100, 800, (12, 700), device=device)
    q = randn(device, BF16, 12, 32, 576)
    whole, _ = ferrule.mla_sparse(q, cache, slots, 0.05)
    for some in (slice(0, 1), slice(3, 8)):
        assert torch.equal(ferrule.mla_sparse(q[some], cache, slots[some], 0.05)[0], whole[some])


def test_latent_prefill(device):
    lengths = [150, 1, 37, 260]
    bounds = starts(device, lengths)
    q, k, v = (randn(device, BF16, sum(lengths), 2, width) for width in (192, 192, 128))
    whole, _ = ferrule.mla_prefill(q, k, v, bounds, bounds, 0.07)
    for *own, expected in zip(*(each.split(lengths) for each in (q, k, v, whole)), strict=True):
        alone = starts(device, [len(expected)])
        assert torch.equal(ferrule.mla_prefill(*own, alone, alone, 0.07)[0], expected)


@pytest.mark.parametrize("lengths", [[1, 70, 5, 1, 33], [0, 0, 0, 33, 0]], ids=["mixed", "beside empty ones"])
@pytest.mark.parametrize("gates", [[2], [2, 128]], ids=["for heads", "for channels"])
def test_deltanet(device, lengths, gates):
    def run(lengths, x, taps, states, *inputs):
        taps, states, bounds = taps.clone(), states.clone(), starts(device, lengths)
        return (
            ferrule.causal_conv1d(x, weight, taps, bounds),
            ferrule.gated_delta_rule(*inputs, states, bounds),
            taps,
            states,
        )

    tokens, weight = sum(lengths), randn(device, BF16, 256, 4)
    x, (q, k, v) = randn(device, BF16, tokens, 256), randn(device, BF16, 3, tokens, 2, 128)
    g, beta = -torch.rand(tokens, *gates, device=device) / 8, torch.rand(tokens, 2, device=device)
    taps, states = randn(device, BF16, len(lengths), 256, 3), randn(device, F32, len(lengths), 2, 128, 128)
    whole = run(lengths, x, taps, states, q, k, v, g, beta)
    for i, (first, end) in enumerate(itertools.pairwise(starts("cpu", lengths).tolist())):
        own, one = slice(first, end), slice(i, i + 1)
        alone = run([end - first], x[own], taps[one], states[one], *(each[own] for each in (q, k, v, g, beta)))
        for got, expected, part in zip(alone, whole, (own, own, one, one), strict=True):
            assert torch.equal(got, expected[part])


def test_matrix_units_give_the_bits_of_vector_units(target):
    plain = {"cpu:amx": "cpu:avx512", "cpu:i8mm": "cpu:neon"}.get(chosen_backend())
    if plain is None:
        pytest.skip("this variant has no matrix unit")
    for qtype in oracles.BLOCK_TYPES:
        weight, x = random_weight(qtype, 37, 1280, torch.device(target)), torch.randn(45, 1280)
        y = ferrule.quantized_matmul(x, weight, qtype)
        with ferrule.use_backend(plain):
            assert torch.equal(y, ferrule.quantized_matmul(x, weight, qtype)), qtype


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "qwen35", "deepseek_v3"])
def test_a_quantised_model_answers_a_prompt_as_it_does_alone(architecture):
    for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
        model = ferrule.accelerate(original_model(architecture).to(device), quantize="q8_0")
        ids = torch.randint(3, 200, (40, 12), device=device)
        options = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        model.generate(ids[:1], **options)  # Its kept recording must not serve below.
        with ferrule.batch_invariant():
            alone, together = (torch.stack(model.generate(each, **options).logits) for each in (ids[:1], ids))
        assert torch.equal(alone, together[:, :1])


def test_it_nests_and_holds_for_one_thread():
    seen = []
    with ferrule.batch_invariant():
        with ferrule.batch_invariant(False):
            seen.append(is_batch_invariant())
        thread = threading.Thread(target=lambda: seen.append(is_batch_invariant()))
        thread.start()
        thread.join()
        seen.append(is_batch_invariant())
    assert [*seen, is_batch_invariant()] == [False, False, True, False]
    with pytest.raises(TypeError, match="enabled must be a bool, got str"), ferrule.batch_invariant("no"):
        pass
