import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ferrule
from ferrule import compat
from oracles import FLOAT_DTYPES, assert_norm, assert_same, norm


@st.composite
def layouts(draw):
    """A shape, and how to cut a view of it from a larger tensor."""
    shape = [*draw(st.lists(st.integers(0, 3), max_size=6)), draw(st.integers(1, 70))]
    steps = [draw(st.integers(1, 2)) for _ in shape]
    return shape, steps, draw(st.permutations(range(len(shape)))), draw(st.integers(0, 3))


def strided(layout, dtype, device):
    shape, steps, order, offset = layout
    sizes = [shape[axis] * steps[axis] for axis in order]
    base = torch.randn(offset + torch.Size(sizes).numel(), device=device).to(dtype)[offset:].view(sizes)
    return base.permute([order.index(axis) for axis in range(len(shape))])[tuple(slice(0, None, s) for s in steps)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(layout=layouts(), dtype=st.sampled_from(FLOAT_DTYPES), weight_dtype=st.sampled_from([*FLOAT_DTYPES, None]))
def test_any_strides(target, layout, dtype, weight_dtype):
    x = strided(layout, dtype, target)
    weight = weight_dtype and torch.randn(2 * x.shape[-1], device=target).to(weight_dtype)[::2]
    y = ferrule.rms_norm(x, weight, 1e-5, weight_offset=1)
    assert y.is_contiguous()
    assert_norm(y, norm(x, weight, 1e-5, 1))
    out = strided(layout, dtype, target)
    assert ferrule.rms_norm(x, weight, 1e-5, weight_offset=1, out=out) is out
    assert_same(out, y)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_add_forms_agree(target, dtype):
    x, residual, weight = (torch.randn(size, device=target).to(dtype) for size in ((5, 3, 72), (5, 3, 72), (72,)))
    y, total = ferrule.add_rms_norm(x, residual, weight)
    assert_same(total, x + residual)
    assert_same(y, ferrule.rms_norm(total, weight))

    out = torch.empty_like(x), torch.empty_like(x)
    assert all(a is b for a, b in zip(ferrule.add_rms_norm(x, residual, weight, out=out), out, strict=True))
    assert ferrule.add_rms_norm_(x, residual, weight) is None
    for got in (out, (x, residual)):
        assert_same(torch.stack(got), torch.stack((y, total)))


def test_out_like_a_transposed_input(target):
    rows = torch.tensor([(-1.0) ** t * (t + 1) for t in range(5)], dtype=torch.bfloat16, device=target)
    x = rows.expand(1, 64, 5).contiguous().transpose(1, 2)
    out = torch.empty_like(x)
    ferrule.rms_norm(x, None, out=out)
    assert_same(out, x.sign())


def test_thread_count_changes_no_bit():
    x = torch.randn(300, 2000)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = ferrule.rms_norm(x, None)
    finally:
        torch.set_num_threads(threads)
    assert_same(ferrule.rms_norm(x, None), alone)


@pytest.mark.parametrize(
    ("plain", "fused", "offset"),
    [(compat.rms_norm, compat.fused_add_rms_norm, 0), (compat.gemma_rms_norm, compat.fused_add_gemma_rms_norm, 1)],
)
def test_vllm_spellings(device, plain, fused, offset):
    x, residual, weight = (torch.randn(size, device=device) for size in ((4, 32), (4, 32), (32,)))
    out = torch.empty_like(x)
    plain(out, x, weight, 0.5)
    assert_norm(out, norm(x, weight, 0.5, offset))
    total = x + residual
    fused(x, residual, weight, 0.5)
    assert_same(residual, total)
    assert_norm(x, norm(total, weight, 0.5, offset))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ferrule.rms_norm(x, x[0, 1:]), r"rms_norm: weight must have shape \[8\], got \[7\]"),
        (lambda x: ferrule.rms_norm(x.double(), None), "x must be float32, float16 or bfloat16, got float64"),
        (lambda x: ferrule.rms_norm(x.to(torch.complex64), None), "got an unsupported dtype"),
        (lambda x: ferrule.rms_norm(x[0, 0], None), "x must have at least 1 dimension"),
        (lambda x: ferrule.rms_norm(x, None, float("nan")), "eps must be finite"),
        (lambda x: ferrule.rms_norm(x.tolist(), None), "rms_norm.* 'x'.* 'list"),
        (lambda x: ferrule.rms_norm(x, None, out=x[:1].expand(2, 8)), "out must not overlap itself"),
        (lambda x: ferrule.add_rms_norm(x, x.half(), None), "residual must be float32, got float16"),
        (lambda x: ferrule.add_rms_norm(x, x, None, out=x), "out must be a tuple of 2 tensors"),
        (lambda x: ferrule.add_rms_norm_(x, x[:1], None), r"add_rms_norm_: residual must have shape \[2, 8\]"),
    ],
)
def test_bad_arguments(target, call, message):
    x = torch.full((2, 8), 3.0, device=target)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(x)
    assert (x == 3).all()
