"""The ops of a decode step, beside PyTorch's own in fp64."""

import pytest
import torch
from torch.nn import functional

import ferrule
from oracles import assert_same, relative_error

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert got.is_contiguous()
    assert relative_error(got, expected) < (1e-5 if got.dtype == torch.float32 else 5e-3)


def turned(x, cos, sin):
    x, cos, sin = x.double(), cos.double().unsqueeze(2), sin.double().unsqueeze(2)
    low, high, rest = x.tensor_split([cos.shape[-1] // 2, cos.shape[-1]], -1)
    return torch.cat([torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin, rest], -1)


@each_dtype
def test_rope_and_the_cache_write(target, dtype):
    q, k, v = torch.randn(2, 3, 8, 32, device=target).to(dtype).split([4, 2, 2], 2)
    cos, sin = torch.randn(2, 1, 3, 24, device=target)
    for got, x in zip(ferrule.rope(q, k, cos, sin), (q, k), strict=True):
        assert_close(got, turned(x, cos, sin))

    keys, values = torch.zeros(2, 2, 2, 5, 32, device=target, dtype=dtype)
    slots = torch.tensor([[0, 1, 2], [4, -1, 3]], device=target)
    assert_close(ferrule.rope_write_cache(q, k, v, cos, sin, keys, values, slots), turned(q, cos, sin))
    assert_same(keys[1, :, 4], ferrule.rope(q, k, cos, sin)[1][1, 0])
    assert_same(values[0, :, :3], v[0].transpose(0, 1))
    assert not values[1, :, :3].any()


@each_dtype
@pytest.mark.parametrize("queries", [1, 18])
def test_attention(target, dtype, queries):
    q = torch.randn(2, queries, 6, 32, device=target).to(dtype)
    keys, values = torch.randn(2, 2, 2, 90, 32, device=target).to(dtype)
    lengths = torch.tensor([90, 40], device=target)
    mask = torch.arange(90, device=target) % 7 != 3
    behind = (lengths.view(2, 1, 1) - queries + torch.arange(queries, device=target).view(-1, 1)) - torch.arange(
        90, device=target
    )
    sees = (behind >= 0) & (behind < 70) & mask
    expected = functional.scaled_dot_product_attention(
        q.double().transpose(1, 2), keys.double(), values.double(), sees[:, None], scale=0.3, enable_gqa=True
    )
    keys[1, :, 40:] = values[1, :, 40:] = torch.nan
    assert_close(ferrule.attention(q, keys, values, lengths, scale=0.3, window=70, mask=mask), expected.transpose(1, 2))
    assert not ferrule.attention(q, keys, values, lengths * 0, softcap=5.0).any()


@each_dtype
@pytest.mark.parametrize("queries", [1, 18])
def test_attention_sinks(target, dtype, queries):
    q = torch.randn(2, queries, 6, 64, device=target).to(dtype)
    keys, values = torch.randn(2, 2, 2, 150, 64, device=target).to(dtype)
    sinks = torch.tensor([-torch.inf, -3, 0, 4, 9, 300], device=target).half()
    wide_keys, wide_values = (each.double().repeat_interleave(3, 1) for each in (keys, values))
    scores = q.double().transpose(1, 2) @ wide_keys.mT / 8
    logits = torch.cat([scores, sinks.double().view(6, 1, 1).expand(2, 6, queries, 1)], -1)
    expected = (logits.softmax(-1)[..., :-1] @ wide_values).transpose(1, 2)
    assert_close(ferrule.attention(q, keys, values, causal=False, sinks=sinks), expected)
    assert not ferrule.attention(q, keys, values, torch.zeros(2, device=target).int(), sinks=sinks).any()


@each_dtype
def test_rope_cos_sin(target, dtype):
    positions = torch.randint(5_000_000, [3, 2, 7], device=target)
    inv_freq = 1e6 ** -(torch.arange(20, device=target) / 20)
    axes = torch.arange(20, device=target) % 3
    angles = positions.float().unsqueeze(-1) * inv_freq
    for results, followed in (
        (ferrule.rope_cos_sin(positions[0], inv_freq, scale=1.5, dtype=dtype), angles[0]),
        (
            ferrule.rope_cos_sin(positions, inv_freq, axes=axes, scale=1.5, dtype=dtype),
            angles.gather(0, axes.expand(1, 2, 7, 20))[0],
        ),
    ):
        for got, function in zip(results, (torch.cos, torch.sin), strict=True):
            assert got.dtype == dtype
            assert_close(got, 1.5 * function(followed.double().repeat(1, 1, 2)))


@each_dtype
@pytest.mark.parametrize(
    ("kind", "formula"),
    [
        ("silu", functional.silu),
        ("sigmoid", torch.sigmoid),
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
        ("relu", torch.relu),
        ("relu2", lambda x: x.relu() ** 2),
        ("tanh", torch.tanh),
    ],
)
def test_activations(target, dtype, kind, formula):
    gate, up = (2 * torch.randn(2, 3, 77, device=target)).to(dtype)
    assert_close(ferrule.activation(gate, kind), formula(gate.double()))
    assert_close(ferrule.glu(gate, up, kind), formula(gate.double()) * up)
    assert ferrule.activation(gate * torch.nan, kind).isnan().all()


@each_dtype
def test_the_clamped_swiglu_of_gpt_oss(target, dtype):
    both = (6 * torch.randn(3, 4, 154, device=target)).to(dtype)
    gate, up = both[..., ::2].double().clamp(max=7), both[..., 1::2].double().clamp(-7, 7)
    got = ferrule.glu(both[..., ::2], both[..., 1::2], alpha=1.702, limit=7.0, up_offset=1.0)
    assert_close(got, gate * torch.sigmoid(1.702 * gate) * (up + 1))


@each_dtype
def test_expert_biases(target, dtype):
    x, weight, bias = (torch.randn(shape, device=target).to(dtype) for shape in ([2, 32], [3, 9, 32], [3, 9]))
    ids = torch.tensor([[2, -1], [0, 1]], device=target)
    for stored, qtype in ((weight.float(), "f32"), (ferrule.quantize(weight, "q8_0"), "q8_0")):
        expected = ferrule.quantized_moe(x, stored, qtype, ids) + bias[ids] * (ids >= 0).unsqueeze(-1)
        assert_same(ferrule.quantized_moe(x, stored, qtype, ids, bias=bias), expected)


@each_dtype
def test_layer_norm(target, dtype):
    x = (torch.randn(5, 200, device=target) + (1e5 if dtype == torch.float32 else 20)).to(dtype)
    weight, bias = torch.randn(2, 200, device=target)
    expected = functional.layer_norm(x.double(), [200], 1 + weight.double(), bias.double())
    assert_close(ferrule.layer_norm(x, weight, bias, weight_offset=1), expected)
    expected = functional.layer_norm(x.double(), [200], eps=0.5)
    assert_close(ferrule.layer_norm(x, None, eps=0.5, out=x), expected)


def test_an_index_past_the_cache(target):
    q, cache, angles = (torch.ones(shape, device=target) for shape in ([1, 1, 1, 8], [1, 1, 4, 8], [1, 1, 8]))
    past = torch.tensor([5], device=target)
    calls = {
        "seq_lens must be in": lambda: ferrule.attention(q, cache, cache, past).isnan().all(),
        "slots must be below 4": lambda: ferrule.rope_write_cache(
            q, q, q * 2, angles, angles, cache, cache, past[None]
        ).any(),
    }
    for message, call in calls.items():
        if target == "cpu" and not ferrule.runtime.backends.chosen_backend().startswith("sycl"):
            with pytest.raises(RuntimeError, match=message):
                call()
        else:
            assert call()
    assert (cache == 1).all()


@each_dtype
def test_elementwise(target, dtype):
    gate, up = (3 * torch.randn(5, 200, device=target)).to(dtype).chunk(2, -1)
    assert_close(ferrule.swiglu(gate, up), functional.silu(gate.double()) * up)
    assert_close(ferrule.geglu(gate, up), functional.gelu(gate.double(), approximate="tanh") * up)
    assert_close(ferrule.sigmoid_glu(gate, up), gate.double().sigmoid() * up)
    assert_close(ferrule.multiply_add(gate, up[0, 0], up[1]), gate.double() * up[0, 0] + up[1])


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_linear(target, dtype, tokens):
    x, weight, bias = (torch.randn(shape, device=target).to(dtype) for shape in ([tokens, 1, 264], [50, 264], [50]))
    assert_close(ferrule.linear(x, weight, bias), functional.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("normalize", [False, True])
def test_routing_and_combining(target, normalize):
    logits = torch.randn(3, 4, 60, device=target)
    weights, ids = ferrule.moe_route(logits, 6, normalize=normalize)
    expected, expected_ids = logits.double().softmax(-1).topk(6)
    assert_same(ids, expected_ids)
    assert_close(weights, expected / expected.sum(-1, keepdim=True) if normalize else expected)
    results = torch.randn(3, 4, 6, 70, device=target)
    assert_close(ferrule.moe_combine(results, weights), (results.double() * weights.unsqueeze(-1)).sum(2))


def decode_layer(x, cache):
    angles, slots = x[:, :, 0], torch.ones(2, 1, dtype=torch.long, device=x.device)
    q = ferrule.rope_write_cache(x, *ferrule.rope(x, x, angles, angles), angles, angles, cache[0], cache[1], slots)
    mixed = ferrule.attention(q, cache[0], cache[1], slots[:, 0] + 1, window=2)
    weights, _ = ferrule.moe_route(ferrule.linear(mixed[:, :, 0], x[0, 0]), 4)
    return ferrule.moe_combine(ferrule.multiply_add(ferrule.swiglu(mixed, q), ferrule.geglu(q, x)), weights)


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("shape", [(7,), (2, 1, 1, 2, 8)])
def test_a_wrong_out_leaves_the_cache_as_it_was(has_gradients, shape):
    x, cache = torch.ones(1, 1, 2, 8, requires_grad=has_gradients), torch.zeros(2, 1, 2, 3, 8)
    angles, slots = torch.ones(1, 1, 8), torch.tensor([[0]])
    with pytest.raises((ValueError, RuntimeError), match="out must have shape"):
        ferrule.rope_write_cache(x, x, x, angles, angles, *cache, slots, out=torch.empty(shape))
    assert not cache.any()


@pytest.mark.parametrize("has_gradients", [False, True])
def test_they_compile_and_refuse_a_backward_pass(device, has_gradients):
    x, cache = torch.randn(2, 1, 4, 16, device=device), torch.randn(2, 2, 4, 3, 16, device=device)
    expected_cache = cache.clone()
    expected = decode_layer(x, expected_cache)
    for layer in (decode_layer, torch.compile(decode_layer, fullgraph=True, backend="aot_eager")):
        written = cache.clone()
        got = layer(x.requires_grad_(has_gradients), written)
        assert_same(got.detach(), expected)
        assert_same(written, expected_cache)
        if has_gradients:
            with pytest.raises(RuntimeError, match="inference only"):
                got.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ferrule.attention(x, x, x.half()), "attention: value_cache must be float32"),
        (lambda x: ferrule.attention(x, x[:, :2], x[:, :2]), "divisor of q's 3 heads, got 2"),
        (lambda x: ferrule.attention(x, x, x, mask=x), "mask must be bool"),
        (lambda x: ferrule.rope(x[0], x, x, x), "rope: q must have 4 dimensions"),
        (lambda x: ferrule.moe_route(x, 9), "top_k must be from 1 to the 8 experts, got 9"),
        (lambda x: ferrule.moe_route(x, 2, out=(x, x.long())), "rows of top_k = 2"),
        (lambda x: ferrule.moe_combine(x, x), "weights must have shape"),
        (lambda x: ferrule.linear(x, x), "weight must have 2 dimensions"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(torch.ones(1, 3, 3, 8))


def test_rope_with_adjacent_pairs(target):
    q = torch.randn(1, 3, 2, 24, device=target)
    cos, sin = torch.randn(2, 1, 3, 12, device=target).repeat(1, 1, 1, 2)
    expected = torch.view_as_real(
        torch.view_as_complex(q.unflatten(-1, (12, 2))) * torch.complex(cos, sin)[:, :, None, :12]
    )
    assert_close(ferrule.rope(q, q, cos, sin, pairs="adjacent")[0], expected.flatten(-2))
    assert_close(ferrule.rope(q, q, cos, sin, pairs="adjacent_to_halves")[1], expected.mT.flatten(-2))


@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing_by_groups(target, sigmoid):
    logits, bias = torch.randn(9, 256, device=target), torch.randn(256, device=target) / 8 if sigmoid else None
    scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(-1)
    groups = (scores + bias if sigmoid else scores).view(9, 8, 32)
    merits = groups.topk(1 + sigmoid).values.sum(-1)
    is_kept = merits >= merits.topk(3).values[:, -1:]
    expected = groups.where(is_kept[..., None], -torch.inf).flatten(1).topk(8).indices
    options = {"sigmoid": sigmoid, "bias": bias, "groups": 8, "top_groups": 3, "scale": 2.5}
    weights, ids = ferrule.moe_route(logits, 8, normalize=False, **options)
    assert_same(ids, expected)
    assert_close(weights, scores.gather(1, expected) * 2.5)
