"""The ops as citizens of PyTorch: fake tensors, compilation, autograd, streams and graphs."""

import pytest
import torch

import ferrule
from oracles import assert_same

ops = torch.ops.ferrule


def samples(device):
    """Arguments for every op."""
    x = torch.randn(64, 3, device=device).bfloat16().T
    gain = torch.randn(64, device=device)
    weight = ferrule.quantize(torch.randn(20, 64, device=device), "q4_0")
    ids = torch.tensor([[3, 19]], device=device)

    codes = torch.zeros(3, 64, dtype=torch.float8_e4m3fn, device=device)
    scale = torch.ones(1, device=device)
    per_group = None, 2, 32, torch.inf, scale

    def new(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    heads = x.reshape(1, 3, 2, 32)
    angles = x[:, :32], x[:, 32:]
    writes = new(1, 2, 5, 32), new(1, 2, 5, 32), heads, heads, heads, *angles, torch.tensor([[4, -1, 0]], device=device)
    lengths, starts = ids[0, :1], torch.tensor([0, 3], device=device)
    pages = heads[0], (ids % 3).int(), lengths
    decodes = heads, *pages, 0.1, None, None, ferrule.mla_plan(lengths)
    prefills = heads[0], heads[0], heads[0, :, :, :16], starts, starts, 0.1, True
    selects = heads[0], heads[0], ids.expand(3, 2) % 4 - 1, 0.1, None, None
    indexes = heads, heads[..., 0], *pages, None
    paged = heads, *[heads[0, :, :, None]] * 2, *pages[1:], None, 2, None, gain[:2], None, None
    sequences = starts, None, -1, None, None
    convolves = new(1, 64, 3), x, None, None, x[:1].T.expand(64, 4), gain, 0, *sequences
    recurs = (
        new(1, 2, 32, 32).float(),
        *[heads[0]] * 3,
        x[:, :2],
        x[:, 2:4],
        gain[:2],
        gain[2:4],
        None,
        True,
        *sequences,
    )

    return {
        "causal_conv1d": convolves,
        "causal_conv1d_into": (new(3, 64), *convolves),
        "gated_delta_rule": recurs,
        "gated_delta_rule_into": (new(3, 2, 32), *recurs),
        "mla_write_cache": (new(2, 2, 64), x[:, :48], x[:, 48:], torch.tensor([3, -1, 0], device=device), None),
        "mla_gather_cache": (*pages, None, 4, torch.float16),
        "mla_gather_cache_into": (new(3, 32), *pages, None),
        "mla_plan": (lengths,),
        "mla_plan_into": (new(3).long(), lengths),
        "mla_decode": (*decodes, 16),
        "mla_decode_into": (new(1, 3, 2, 16), new(1, 3, 2).float(), *decodes),
        "mla_sparse": (*selects, 16),
        "mla_sparse_into": (new(3, 2, 16), new(3, 2).float(), *selects),
        "mla_indexer": (*indexes, 2),
        "mla_indexer_into": (new(1, 3, 2).int(), *indexes),
        "paged_write_cache": (new(2, 2, 2, 32), new(2, 2, 2, 32), heads[0], heads[0], writes[-1][0] - 1, None, None),
        "paged_attention": paged,
        "paged_attention_into": (new(1, 3, 2, 32), *paged),
        "mla_prefill": prefills,
        "mla_prefill_into": (new(3, 2, 16), new(3, 2).float(), *prefills),
        "merge_attention": (x, gain[:3], x + 1, gain[3:6]),
        "merge_attention_into": (new(3, 64), new(3).float(), x, gain[:3], x + 1, gain[3:6]),
        "rms_norm": (x, gain, 1e-6, 1.0),
        "rms_norm_into": (new(3, 64), x, None, 1e-6, 0.0),
        "add_rms_norm": (x, x + 1, gain, 1e-6, 0.0),
        "add_rms_norm_into": (new(3, 64), new(3, 64), x, x + 1, gain, 1e-6, 0.0),
        "add_rms_norm_": (x.clone(), x + 1, gain, 1e-6, 0.0),
        "gated_rms_norm": (x, x + 1, gain, 1e-6, 0, True, 16, 0),
        "gated_rms_norm_into": (new(3, 64), x, x + 1, gain, 1e-6, 1, True, None, 2),
        "layer_norm": (x, gain, gain + 1, 1e-5, 1.0),
        "layer_norm_into": (new(3, 64), x, None, None, 1e-5, 0.0),
        "quantize_fp8": (x, None, 0, 128, 2.0, None),
        "quantize_fp8_into": (codes, None, x, scale, 0, 128, 2.0, None),
        "rms_norm_fp8": (x, x + 1, gain, 1e-6, 1.0, scale, 1, 128, torch.inf, None),
        "rms_norm_fp8_into": (codes, new(3, 2).float(), x, None, gain, 1e-6, 1.0, *per_group),
        "add_rms_norm_fp8_": (x, x + 1, gain, 1e-6, 1.0, *per_group),
        "add_rms_norm_fp8_into": (codes, new(3, 2).float(), x, x + 1, gain, 1e-6, 1.0, *per_group),
        "concat_quantize_fp8": (x, x[:, :8], scale),
        "concat_quantize_fp8_into": (codes, x[:, 8:], x[:, :8], scale),
        "dequantize": (weight, 2, 0, torch.float16),
        "dequantize_into": (new(20, 64), weight, 2, 0),
        "quantize": (x, 8),
        "quantize_into": (new(3, 68).byte(), x, 8),
        "quantized_matmul": (x, weight, 2, 0),
        "quantized_matmul_into": (new(3, 20), x, weight, 2, 0),
        "quantized_moe": (x, weight.view(4, 5, -1), 2, 0, ids.expand(3, 2) % 4, gain[:20].view(4, 5)),
        "quantized_moe_into": (new(3, 2, 5), x, weight.view(4, 5, -1), 2, 0, ids.expand(3, 2) % 4),
        "quantized_embedding": (ids, weight, 2, 0, torch.bfloat16),
        "quantized_embedding_into": (new(1, 2, 64), ids, weight, 2, 0),
        "linear": (x, x, gain[:3]),
        "linear_into": (new(3, 3), x, x, None),
        "activation": (x, 2),
        "activation_into": (new(3, 64), x, 7),
        "glu": (x, x, 0, 1.702, 7.0, 1.0),
        "glu_into": (new(3, 64), x, gain, 5, 1.0, None, 0.0),
        "swiglu": (x, x),
        "swiglu_into": (new(3, 64), x, gain),
        "sigmoid_glu": (x, x),
        "sigmoid_glu_into": (new(3, 64), x, gain),
        "geglu": (x, x),
        "geglu_into": (new(3, 64), x, gain),
        "multiply_add": (x, scale, None),
        "multiply_add_into": (new(3, 64), x, None, gain),
        "rope_cos_sin": (ids, gain, None, 1.0, torch.bfloat16),
        "rope_cos_sin_into": (new(1, 2, 4), new(1, 2, 4), ids[None], gain[:2], ids[0] * 0, 2.0),
        "rope": (heads, heads, *angles),
        "rope_into": (new(1, 3, 2, 32), new(1, 3, 2, 32), heads, heads, *angles),
        "rope_write_cache": writes,
        "rope_write_cache_into": (new(1, 3, 2, 32), *writes),
        "attention": (heads, heads[:, :2], heads[:, 1:], None, None, None, True, None, None, gain[:2]),
        "attention_into": (
            new(1, 3, 2, 32),
            heads,
            heads[:, :2],
            heads[:, 1:],
            ids[0, :1] - 1,
            None,
            0.1,
            True,
            2,
            9.0,
        ),
        "moe_route": (x, 4, True),
        "moe_route_into": (new(3, 4), new(3, 4).int(), x, False),
        "moe_combine": (x, gain[:3]),
        "moe_combine_into": (new(64), x, gain[:3]),
        "sample": (x, torch.arange(3, device=device), x > 0, 1.2, 0.7, 5, 0.9, 0.01),
        "sample_into": (new(3).long(), x, None, None, 1.0, 1.0, 0, 1.0, 0.0),
        "pack": (weight, 2, 0, int(device == "cpu")),
    }


REGISTERED = sorted(
    name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("ferrule::")
)


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(device, name):
    arguments = samples(device)[name]
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(getattr(argument, "dtype", None) == torch.float8_e4m3fn for argument in arguments):
        checks.append("test_schema")  # It cannot compare FP8 inputs.
    results = torch.library.opcheck(getattr(ops, name).default, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def make_layer(device):
    gain = torch.randn(64, device=device)
    weight = ferrule.quantize(torch.randn(64, 64, device=device), "q4_0")
    packed = ferrule.pack(weight, "q4_0")

    def layer(x, ids):
        rows = ferrule.quantized_embedding(ids, packed, ferrule.QuantType.Q4_0)
        y, total = ferrule.add_rms_norm(x, rows, gain, weight_offset=1)
        y = ferrule.quantized_matmul(y, packed, "q4_0")
        experts, routing = weight.view(2, 32, -1), torch.stack((ids % 3 - 1, ids % 2), 1)
        y = y + ferrule.compat.ggml_moe_a8_vec(y, experts, routing, 2, 2, 32, len(y)).view(y.shape)
        ferrule.add_rms_norm_(y, total, gain)
        ferrule.compat.gemma_rms_norm(total, ferrule.rms_norm(y, None), gain, 1e-6)
        y = ferrule.gated_rms_norm(ferrule.gated_rms_norm(y, total, gain, route="split"), y, None, group_size=16)
        q, scale = ferrule.add_rms_norm_fp8_(y, total, gain, per="tensor")
        codes = [
            q,
            ferrule.rms_norm_fp8(y, gain, gate=total, per="group", group_size=32, scale_ub=scale * 400)[0],
            ferrule.compat.scaled_fp8_quant(y, scale, 50)[0][: len(y)],
            ferrule.concat_quantize_fp8(y[:, 16:], total[:, :16], scale),
        ]
        again = ferrule.dequantize(ferrule.quantize(y, 8), 8) + sum(part.float() for part in codes)
        return ferrule.compat.ggml_mul_mat_a8(weight, total, 2, 64), again

    return layer


def test_compiles_as_one_graph(device):
    layer = make_layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (2, 21):
        inputs = torch.randn(tokens, 64, device=device), torch.randint(64, (tokens,), device=device)
        assert_same(torch.stack(compiled(*inputs)), torch.stack(layer(*inputs)))


@pytest.mark.parametrize("compiles", [False, True])
def test_forward_works_with_gradients_on_and_backward_raises(device, compiles):
    layer = make_layer(device)
    x, ids = torch.randn(3, 64, device=device), torch.randint(64, (3,), device=device)
    expected, _ = layer(x, ids)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    got, _ = run(x.requires_grad_(), ids)
    assert_same(got.detach(), expected)
    with pytest.raises(RuntimeError, match="inference only"):
        got.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda weight: ferrule.rms_norm(torch.ones(2, 4), weight[0]),
        lambda weight: ferrule.gated_rms_norm(torch.ones(2, 4), torch.ones(2, 4), weight[0]),
        lambda weight: ferrule.rms_norm_fp8(torch.ones(2, 4), weight[0])[0].float(),
        lambda weight: ferrule.add_rms_norm_fp8_(torch.ones(2, 4), torch.ones(2, 4), weight[0])[1],
        lambda weight: ferrule.dequantize(weight, "f32"),
        lambda weight: ferrule.quantized_matmul(torch.ones(4), weight, "f32"),
        lambda weight: ferrule.quantized_embedding(torch.tensor([1]), weight, "f32"),
    ],
)
def test_a_trainable_weight_alone_blocks_backward(call):
    y = call(torch.nn.Parameter(torch.ones(2, 4)))
    with pytest.raises(RuntimeError, match="inference only"):
        y.mul_(2).sum().backward()


def test_autocast_changes_nothing(target):
    x, weight = torch.randn(2, 64, device=target), ferrule.quantize(torch.randn(8, 64, device=target), "q8_0")
    with torch.autocast(target):
        y = ferrule.quantized_matmul(x, weight, "q8_0")
    assert_same(y, ferrule.quantized_matmul(x, weight, "q8_0"))


def test_meta_tensors_give_shapes():
    x, weight = torch.empty(5, 64, device="meta").half(), torch.empty(7, 68, dtype=torch.uint8, device="meta")
    y = ferrule.quantized_matmul(ferrule.rms_norm(x, None), weight, "q8_0")
    assert (y.shape, y.dtype) == ((5, 7), torch.float16)


@pytest.mark.parametrize("tokens", [1, 40])
def test_cuda_graph_on_a_side_stream(cuda, tokens):
    layer = make_layer(cuda)
    x, ids = torch.randn(tokens, 64, device=cuda), torch.randint(64, (tokens,), device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        captured = layer(x, ids)
    x.neg_()
    graph.replay()
    assert_same(torch.stack(captured), torch.stack(layer(x, ids)))


def test_a_product_waits_for_the_weight_that_was_just_written(cuda):
    x = torch.ones(1, 4096, device=cuda)
    weight = torch.empty(4096, 4352, dtype=torch.uint8, device=cuda)
    sources = [torch.full((4096, 4096), 127.0 * sign, device=cuda) for sign in (1, -1)]
    results = []
    for step in range(20):
        ferrule.quantize(sources[step % 2], "q8_0", out=weight)
        results.append(ferrule.quantized_matmul(x, weight, "q8_0") * (-1) ** step)
    torch.testing.assert_close(torch.cat(results), torch.full((20, 4096), 127.0 * 4096, device=cuda))


def test_tensors_on_two_devices(cuda):
    with pytest.raises((ValueError, RuntimeError), match=r"weight must be on the device of x \(cuda:0\), got cpu"):
        ferrule.rms_norm(torch.ones(4, device=cuda), torch.ones(4))
