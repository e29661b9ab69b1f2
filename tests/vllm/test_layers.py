"""Each replacement beside its `forward_native`, with the arguments that vLLM passes."""

import pytest
import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention.mla_attention import _DecodeConcatQuantFP8
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.rotary_embedding import get_rope

import ferrule

INPUTS = {
    "dense": lambda: torch.randn(6, 256),
    "transposed": lambda: torch.randn(256, 6).T,
    "heads of a projection": lambda: torch.randn(6, 5, 256)[:, 1:3],
    "empty": lambda: torch.randn(0, 256),
}


@pytest.fixture(params=["cpu", "sycl"])
def forward(request, configure):
    """Calls a layer, and checks that one of Ferrule's ops ran."""
    backend = request.param
    configure()

    def call(layer, *arguments):
        with ferrule.use_backend(backend), ferrule.trace() as calls:
            result = layer(*arguments)
        assert [call.backend for call in calls] == [backend]
        return result

    return call


@pytest.fixture(params=INPUTS)
def make(request):
    def keeping_strides(dtype=torch.bfloat16):
        values = INPUTS[request.param]()
        return torch.empty_strided(values.shape, values.stride(), dtype=dtype).copy_(values)

    return keeping_strides


def with_weights(layer):
    layer.weight.data = torch.randn(256).bfloat16()
    return layer


def assert_same_codes(got, expected):
    """vLLM multiplies by a scale's reciprocal, so a tie may go the other way."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    distances = (got.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
    assert (distances <= 1).all()
    assert distances.sum() <= 0.02 * distances.numel()


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("kind", "options"), [(RMSNorm, {}), (RMSNorm, {"has_weight": False}), (GemmaRMSNorm, {})])
def test_norms(forward, make, kind, options, has_residual):
    layer = with_weights(kind(256, eps=0.1, **options))
    inputs = [make() for _ in range(1 + has_residual)]
    got = forward(layer, *inputs)
    torch.testing.assert_close(got, layer.forward_native(*inputs), rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("options", [{}, {"norm_before_gate": True}, {"group_size": 64, "activation": "sigmoid"}])
def test_the_gated_norm(forward, make, options, has_gate):
    layer = with_weights(RMSNormGated(256, eps=0.1, **options))
    inputs = make(), make() if has_gate else None
    torch.testing.assert_close(forward(layer, *inputs), layer.forward_native(*inputs))


@pytest.mark.parametrize(("kind", "arguments"), [(SiluAndMul, []), (GeluAndMul, []), (GeluAndMul, ["tanh"])])
def test_gated_activations(forward, make, kind, arguments):
    layer, x = kind(*arguments), make(torch.float32)
    torch.testing.assert_close(forward(layer, x), layer.forward_native(x))


@pytest.mark.parametrize("x", [torch.arange(1536.0).view(6, 256).sin(), torch.arange(1536.0).view(256, 6).sin().T])
@pytest.mark.parametrize(
    ("static", "shape", "options", "arguments"),
    [
        (True, GroupShape.PER_TENSOR, {}, [torch.tensor(0.01)]),
        (True, GroupShape.PER_TENSOR, {"num_token_padding": 17}, [torch.tensor([0.001])]),
        (False, GroupShape.PER_TENSOR, {}, []),
        (False, GroupShape.PER_TOKEN, {}, [None, torch.tensor([0.5]), False]),
        (False, GroupShape(1, 128), {}, []),
        (False, GroupShape(1, 64), {"column_major_scales": True}, []),
    ],
)
def test_fp8(forward, x, static, shape, options, arguments):
    layer = QuantFP8(static, shape, **options)
    codes, scales = forward(layer, x.bfloat16(), *arguments)
    expected_codes, expected_scales = layer.forward_native(x.bfloat16().contiguous(), *arguments)
    assert_same_codes(codes, expected_codes)
    torch.testing.assert_close(scales, expected_scales, check_stride=True)


@pytest.mark.parametrize("rope_size", [64, 0])
def test_the_queries_of_latent_decode(forward, rope_size):
    layer = _DecodeConcatQuantFP8(static=True, group_shape=GroupShape.PER_TENSOR, compile_native=True)
    inputs = torch.randn(4, 3, 512).bfloat16().transpose(0, 1), torch.randn(3, 4, 192).bfloat16()[..., :rope_size]
    assert_same_codes(forward(layer, *inputs, torch.tensor(0.02)), layer.forward_native(*inputs, torch.tensor(0.02)))


def test_what_has_no_kernel_is_left_to_vllm(configure):
    configure()
    x = torch.randn(3, 200)
    cases = [
        (RMSNorm(200, var_hidden_size=100), [x]),
        (GemmaRMSNorm(200), [x.bfloat16(), x]),
        (RMSNormGated(200), [x.double(), x.double()]),
        (QuantFP8(False, GroupShape(1, 128)), [x]),
        (QuantFP8(False, GroupShape(1, 100), use_ue8m0=True), [x]),
    ]
    for layer, inputs in cases:
        assert layer.unsupported_reason(*inputs)
        with ferrule.trace() as calls:
            got = layer(*inputs)
        assert not calls
        torch.testing.assert_close(got, layer.forward_native(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("custom_ops", "count"), [(["none"], 1), (["none", "-gemma_rms_norm"], 0)])
def test_compiled_code_keeps_vllm_s_op_for_its_fusions(configure, custom_ops, count):
    configure(enforce_eager=False, compilation_config={"custom_ops": custom_ops})
    layer, inputs = with_weights(GemmaRMSNorm(256)), torch.randn(2, 5, 256).unbind()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with ferrule.trace() as calls:
        got = compiled(*inputs)
        assert not calls
        torch.testing.assert_close(got, layer(*inputs))
    assert len(calls) == count


@pytest.mark.parametrize(("tokens", "heads"), [(3, 4), (3, 1), (1, 4), (1, 1)])
def test_the_rotary_kernel_for_the_cpu_gets_a_row_for_each_token(configure, monkeypatch, tokens, heads):
    configure()
    layer, positions = get_rope(8, 64, dtype=torch.float32), torch.tensor([5, 9, 2])[:tokens]

    def kernel(positions, query, key, *_):
        assert query.dim() == key.dim() == 2
        for given, rotated in zip((query, key), layer.forward_native(positions, query, key), strict=True):
            given.copy_(rotated)

    monkeypatch.setattr("vllm._custom_ops.rotary_embedding", kernel)
    q, k = torch.randn(tokens, heads, 24)[..., 16:], torch.randn(tokens, 40)[:, None, 32:]
    expected = layer.forward_native(positions, q.clone(), k.clone())
    torch.testing.assert_close(layer.forward_cpu(positions, q, k), expected)
    torch.testing.assert_close((q, k), expected)
