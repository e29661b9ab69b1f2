import pytest
import torch

import ferrule
from ferrule import compat
from oracles import FLOAT_DTYPES, assert_same, fp8

FP8 = torch.float8_e4m3fn
each_scaling = pytest.mark.parametrize(
    "options",
    [{"per": "tensor"}, {"per": "token"}, {"per": "group"}, {"per": "group", "group_size": 32, "scale_ub": 1.5}],
    ids=str,
)


def assert_quantized(got, expected):
    assert got[0].dtype == FP8
    assert_same(got[0].view(torch.uint8), expected[0].view(torch.uint8))
    assert_same(got[1], expected[1])


@each_scaling
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_codes_and_scales_are_pytorchs(target, dtype, options):
    x = torch.randn(3, 2, 256, device=target).to(dtype)
    x[0, 0] = 0
    x[1, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    expected = fp8(x, **options)
    assert_quantized(ferrule.quantize_fp8(x, **options), expected)

    given = expected[1].to(target)
    q, scale = ferrule.quantize_fp8(x, given, per="token", group_size=7)
    assert scale is given
    assert_quantized((q, scale), expected)

    for scale in (None, given):
        out = [
            torch.zeros(part.shape[::-1], dtype=part.dtype, device=target).permute(*reversed(range(part.dim())))
            for part in expected
        ]
        got = ferrule.quantize_fp8(x, scale, **options, out=out)
        assert got[0] is out[0]
        assert got[1] is out[1]
        assert_quantized(got, expected)


def test_every_bf16_value(target):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).view(-1, 512)
    for scale in (torch.tensor(1.0), torch.tensor([0.3])):
        q, _ = ferrule.quantize_fp8(x.to(target), scale.to(target))
        assert_same(q.float(), (x.float() / scale).clamp(-448, 448).to(FP8).float())


def test_a_bound_in_a_tensor(target):
    x = torch.randn(4, 64, device=target)
    bound = torch.tensor([0.5], device=target)
    assert_quantized(ferrule.quantize_fp8(x, per="token", scale_ub=bound), fp8(x, per="token", scale_ub=0.5))


@each_scaling
def test_fused_forms_have_the_bits_of_the_pair(target, options):
    x, other, weight = (torch.randn(size, device=target).bfloat16() for size in ((5, 256), (5, 256), (256,)))
    plain = ferrule.rms_norm(x, weight, 1e-5, weight_offset=1)
    assert_quantized(ferrule.rms_norm_fp8(x, weight, 1e-5, weight_offset=1, **options), fp8(plain, **options))
    gated = ferrule.gated_rms_norm(x, other, weight)
    assert_quantized(ferrule.rms_norm_fp8(x, weight, gate=other, **options), fp8(gated, **options))
    y, total = ferrule.add_rms_norm(x, other, weight)
    assert_quantized(ferrule.add_rms_norm_fp8_(x, other, weight, **options), fp8(y, **options))
    assert_same(other, total)


def test_concat(target):
    q_nope = torch.randn(4, 3, 512, device=target).bfloat16().transpose(0, 1)
    q_rope = torch.randn(3, 4, 192, device=target).bfloat16()[..., 128:]
    expected, scale = fp8(torch.cat((q_nope, q_rope), -1))
    assert_quantized((ferrule.concat_quantize_fp8(q_nope, q_rope, scale.to(target)), scale), (expected, scale))


@pytest.mark.parametrize(("per", "shape"), [("tensor", (1,)), ("token", (0, 1)), ("group", (0, 2))])
def test_an_empty_batch(target, per, shape):
    x = torch.empty(0, 256, device=target)
    for q, scale in (
        ferrule.quantize_fp8(x, per=per),
        ferrule.rms_norm_fp8(x, None, per=per),
        ferrule.add_rms_norm_fp8_(x, x, None, per=per),
    ):
        assert q.shape == x.shape
        assert_same(scale, torch.full(shape, 1 / (448 * 512)))


@pytest.mark.parametrize("per_token", [False, True])
def test_vllm_spelling(device, per_token):
    x = torch.randn(3, 64, device=device)
    expected = fp8(x, per="token" if per_token else "tensor")
    assert_quantized(compat.scaled_fp8_quant(x, use_per_token_if_dynamic=per_token), expected)
    q, scale = compat.scaled_fp8_quant(x, None, 17, None, per_token)
    assert (q.shape, scale.shape) == ((17, 64), (17, 1) if per_token else (1,))
    assert_quantized((q[:3], scale[:3]), expected)
    assert not q[3:].float().any()
    q, _ = compat.scaled_fp8_quant(x, expected[1].to(device), 17)
    assert_quantized((q[:3], expected[1]), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ferrule.quantize_fp8(x, per="row"), "quantize_fp8: per must be one of 'tensor', 'token', 'group'"),
        (lambda x: ferrule.quantize_fp8(x, per="group"), "group_size must be a positive divisor of the row's 8 values"),
        (lambda x: ferrule.quantize_fp8(x, per="group", group_size=0), "group_size must be a positive divisor"),
        (lambda x: ferrule.quantize_fp8(x, x[0]), r"scale must have shape \[1\], or \[2, 1\]"),
        (lambda x: ferrule.quantize_fp8(x, 0.5), "quantize_fp8.* 'scale'.* 'float"),
        (lambda x: ferrule.quantize_fp8(x[0, 0]), "x must have at least 1 dimension"),
        (lambda x: ferrule.quantize_fp8(x, x[0, 0], out=(x.to(FP8), x)), r"out\[1\] must be like the given scale"),
        (
            lambda x: ferrule.add_rms_norm_fp8_(x, x, None, scale_ub=-1.0),
            "add_rms_norm_fp8_: scale_ub must be at least 0",
        ),
        (lambda x: ferrule.concat_quantize_fp8(x, x.half(), x[0, 0]), "q_rope must be float32, got float16"),
    ],
)
def test_bad_arguments(target, call, message):
    x = torch.full((2, 8), 3.0, device=target)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(x)
    assert (x == 3).all()
