"""The Ascend route, on the hardware where there is some and on a mock elsewhere. test_npu.py runs this file."""

import importlib.util
import sys

import mock_device
import pytest
import torch

import ferrule
from oracles import FLOAT_DTYPES, assert_norm, assert_same, assert_split, fp8, gated_norm, norm

if importlib.util.find_spec("torch_npu") is None:
    mock_device.install()
else:
    importlib.import_module("torch_npu")

each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES)
falls_back = pytest.mark.filterwarnings("ignore:Ferrule runs")


def on_npu(*tensors):
    return [None if tensor is None else tensor.to("npu") for tensor in tensors]


def operands(dtype, *shape):
    return [torch.randn(size).to(dtype) for size in (shape, shape, shape[-1:])]


@pytest.fixture
def calls():
    with ferrule.trace() as traced:
        yield traced


def ran(calls):
    return [(call.backend, call.kernel) for call in calls]


def test_only_npu_tensors_import_the_route():
    assert "npu" in ferrule.backends()
    with ferrule.use_backend("npu"):
        ferrule.gated_rms_norm(torch.ones(4), torch.ones(4), None, route="split")
    assert "ferrule.ops.npu" not in sys.modules


@each_dtype
@pytest.mark.parametrize(
    ("weight_dtype", "offset", "kernel"),
    [
        ("same", 0, "npu_rms_norm"),
        ("same", 1, "npu_gemma_rms_norm"),
        ("same", 0.5, "npu_rms_norm"),
        ("other", 1, "npu_rms_norm"),
        (None, 1, "npu_rms_norm"),
    ],
)
def test_rms_norm(calls, monkeypatch, dtype, weight_dtype, offset, kernel):
    monkeypatch.setenv("FERRULE_STRICT", "1")
    x, _, weight = operands(dtype, 3, 5, 128)
    weight = {
        "same": weight,
        "other": torch.randn(128).to(torch.float16 if dtype == torch.float32 else torch.float32),
        None: None,
    }[weight_dtype]
    assert_norm(ferrule.rms_norm(*on_npu(x, weight), 1e-3, weight_offset=offset), norm(x, weight, 1e-3, offset))
    assert ran(calls) == [("npu", kernel)]


@each_dtype
@pytest.mark.parametrize(("offset", "kernel"), [(0, "npu_add_rms_norm"), (1, "add + npu_gemma_rms_norm")])
def test_add_rms_norm(calls, dtype, offset, kernel):
    x, residual, weight = operands(dtype, 7, 769)
    inputs = on_npu(x, residual, weight)
    results = ferrule.add_rms_norm(*inputs, weight_offset=offset)
    assert_same(inputs[1], residual)
    ferrule.add_rms_norm_(*inputs, weight_offset=offset)
    for y, total in (results, inputs[:2]):
        assert_same(total, x + residual)
        assert_norm(y, norm(x + residual, weight, offset=offset))
    assert ran(calls) == [("npu", kernel)] * 2


@each_dtype
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("route", ["auto", "split"])
def test_the_gated_norm_takes_the_split_route(calls, dtype, activation, route):
    x, gate, weight = operands(dtype, 2, 3, 128)
    inputs = on_npu(x, gate, weight)
    y = ferrule.gated_rms_norm(*inputs, activation=activation, route=route)
    assert_split(y, gated_norm(x, gate, weight, activation=activation))
    assert_same(inputs[1], gate)
    assert_same(ferrule.gated_rms_norm(*inputs, activation=activation, route=route, out=inputs[1]), y)
    assert [(backend, "split" in kernel) for backend, kernel in ran(calls)] == [("npu", True)] * 2


@falls_back
@pytest.mark.parametrize("options", [{"group_size": 32}, {"norm_before_gate": False}], ids=str)
def test_other_gated_norms_use_the_formula(calls, options):
    inputs = operands(torch.bfloat16, 4, 128)
    assert_norm(ferrule.gated_rms_norm(*on_npu(*inputs), **options), gated_norm(*inputs, **options))
    assert ran(calls) == [("native", "pytorch")]


@falls_back
def test_fp8_uses_the_formula(calls):
    x = torch.stack((torch.zeros(128), torch.full((128,), 2.0))).bfloat16()
    q, scale = ferrule.rms_norm_fp8(x.to("npu"), None, per="group")
    assert_same(q.cpu().float(), x.float() * 224)
    assert_same(scale, fp8(x / 2, per="token")[1])
    assert ran(calls) == [("native", "pytorch")]


def test_strict_mode_refuses_the_formula(monkeypatch):
    monkeypatch.setenv("FERRULE_STRICT", "1")
    with pytest.raises(RuntimeError, match="no kernel for npu tensors"):
        ferrule.gated_rms_norm(*on_npu(*operands(torch.float32, 8)), route="fused")


@pytest.mark.parametrize("shape", [(0, 128), (2, 1, 1, 1, 1, 1, 1, 1, 2, 8)])
def test_shapes_past_the_ops_limits(shape):
    x, other, weight = operands(torch.float16, *shape)
    assert_norm(ferrule.rms_norm(*on_npu(x, weight)), norm(x, weight))
    assert_norm(ferrule.add_rms_norm(*on_npu(x, other, weight))[0], norm(x + other, weight))
    assert_split(ferrule.gated_rms_norm(*on_npu(x, other, weight)), gated_norm(x, other, weight))


def test_known_values():
    columns = torch.tensor([[3.0, 1], [4, 1]]).to("npu").t()
    torch.testing.assert_close(
        ferrule.rms_norm(columns, None).cpu(), torch.tensor([[0.8485, 1.1314], [1, 1]]), rtol=0, atol=1e-4
    )
    assert (ferrule.rms_norm(torch.full((1, 64), 300.0).half().to("npu"), None).cpu() == 1).all()
    twos, tenths = on_npu(torch.full((1, 64), 2.0).bfloat16(), torch.full((64,), 0.1))
    assert (ferrule.rms_norm(twos, tenths, weight_offset=1).cpu() == 1.1015625).all()


def test_bad_arguments_never_reach_torch_npu(calls):
    x, _, weight = operands(torch.float32, 2, 8)
    with pytest.raises((ValueError, RuntimeError), match=r"rms_norm: weight must have shape \[8\], got \[7\]"):
        ferrule.rms_norm(*on_npu(x, weight[1:]))
    with pytest.raises((ValueError, RuntimeError), match="weight must be on the device of x"):
        ferrule.rms_norm(x.to("npu"), weight)
    assert not calls
