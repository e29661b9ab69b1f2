import json
import os
import subprocess
import sys

import pytest
import torch

import ferrule
from oracles import FLOAT_DTYPES, assert_norm, assert_same, assert_split, gated_norm


def operands(device, dtype, *shape):
    return [torch.randn(size, device=device).to(dtype) for size in (shape, shape, shape[-1:])]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "sigmoid"},
        {"norm_before_gate": False},
        {"group_size": 32, "norm_before_gate": False},
        {"group_size": 8},
    ],
    ids=str,
)
def test_every_option(target, dtype, options):
    x, gate, weight = operands(target, dtype, 3, 5, 96)
    y = ferrule.gated_rms_norm(x, gate, weight, 1e-3, **options)
    assert_norm(y, gated_norm(x, gate, weight, 1e-3, **options))
    assert ferrule.gated_rms_norm(x, gate, weight, 1e-3, **options, out=gate) is gate
    assert_same(gate, y)


def test_no_gate_is_the_plain_norm(target):
    x, _, weight = operands(target, torch.bfloat16, 4, 128)
    for route in ("auto", "fused", "split"):
        assert_same(ferrule.gated_rms_norm(x, None, weight, route=route), ferrule.rms_norm(x, weight))


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_split_route(target, activation):
    x, gate, weight = operands(target, torch.bfloat16, 9, 128)
    before = gate.clone()
    with ferrule.trace() as calls:
        y = ferrule.gated_rms_norm(x, gate, weight, activation=activation, route="split")
        ferrule.gated_rms_norm(x, gate, weight, activation=activation)
    assert_split(y, gated_norm(x, gate, weight, activation=activation))
    assert_same(gate, before)
    assert [(call.op, "split" in call.kernel) for call in calls] == [
        ("gated_rms_norm", True),
        ("gated_rms_norm", False),
    ]


ROUTES_TAKEN = """
import json, os, torch, ferrule
os.environ["FERRULE_SPLIT_GATED_RMS_NORM"] = "1"  # Too late to count.
x = torch.ones(1024, 8)
with ferrule.trace() as calls:
    ferrule.gated_rms_norm(x, x, None)
    ferrule.gated_rms_norm(x[1:], x[1:], None)
    ferrule.gated_rms_norm(x[None], x[None], None)
    ferrule.gated_rms_norm(x, None, None)
    for options in ({"route": "fused"}, {"group_size": 4}, {"norm_before_gate": False}):
        ferrule.gated_rms_norm(x, x, None, **options)
print(json.dumps(["split" in call.kernel for call in calls]))
"""


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("FERRULE_SPLIT_GATED_RMS_NORM", "1"),
        ("XLLM_NATIVE_SPLIT_GATED_RMS_NORM", "1"),
        ("FERRULE_SPLIT_GATED_RMS_NORM", "0"),
    ],
)
def test_the_switch_and_the_row_rule(variable, value):
    output = subprocess.check_output([sys.executable, "-c", ROUTES_TAKEN], env=os.environ | {variable: value})
    assert json.loads(output) == [value == "1"] + [False] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "gelu"}, "gated_rms_norm: activation must be one of 'silu', 'sigmoid', got 'gelu'"),
        ({"route": None}, "route must be one of 'auto', 'fused', 'split', got None"),
        ({"group_size": 3}, "group_size must be a positive divisor of the row's 8 values, got 3"),
        ({"group_size": -4}, "group_size must be a positive divisor"),
        ({"route": "split", "norm_before_gate": False}, "norm_before_gate must be true on the split route"),
    ],
)
def test_bad_arguments(target, options, message):
    x = torch.full((2, 8), 3.0, device=target)
    with pytest.raises((ValueError, RuntimeError), match=message):
        ferrule.gated_rms_norm(x, x, None, **options, out=x)
    assert (x == 3).all()
