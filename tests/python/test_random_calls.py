"""Seeded random calls beside the reference back end. FERRULE_RANDOM_CALLS is their number for each family."""

import os
import random

import pytest
import torch

import ferrule
from outcomes import assert_same_bits, outcome, tensors_in, with_tensors
from random_calls import FAMILIES, FLOATS, Dice

CALLS = int(os.environ.get("FERRULE_RANDOM_CALLS", "300"))
FIRST_SEED = int(os.environ.get("FERRULE_RANDOM_SEED", "0"))
REFUSALS = (ValueError, TypeError, RuntimeError)
# Of a result's length, or of that of as many ones, so that a few values that cancel need no more.
ERRORS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
ROUNDED_OPERANDS = {"quantized_matmul": 0.04, "quantized_moe": 0.04}


def laid_out(rng, tensor, device):
    """The same values with axes in another order, gaps, or an offset. The rest of the memory is NaN or -1."""
    if tensor.dim() == 0 or rng.random() < 0.5:
        return tensor.to(device, copy=True)
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.4 else range(tensor.dim())
    strides, span = [0] * tensor.dim(), rng.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis] = span
        span *= tensor.shape[axis] + rng.choice([0, 0, 1, 8])
    offset = rng.choice([0, 0, 1, 8])
    memory = torch.full([(span + offset + 1) * tensor.itemsize], 255, dtype=torch.uint8, device=device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)


def spoilt_tensor(rng, tensor):
    axis = rng.randrange(tensor.dim())
    is_index = tensor.dtype in (torch.int32, torch.int64)
    ways = [
        lambda: tensor.unsqueeze(axis),
        lambda: tensor.flatten()[:1].float().sum().to(tensor.dtype),
        lambda: tensor.narrow(axis, 0, max(tensor.shape[axis] - 1, 0)),
        lambda: tensor.narrow(axis, 0, 0),
        lambda: tensor.flatten(),
        lambda: tensor.to(rng.choice([torch.float64, torch.int8, torch.complex64])),
        lambda: tensor + rng.choice([1000, -1000, 2**31 - 1000]) if is_index else tensor.float().int(),
    ]
    return rng.choice(ways)()


def spoilt(rng, named):
    name = rng.choice(list(named))
    if isinstance(named[name], torch.Tensor) and named[name].dim() > 0 and rng.random() < 0.9:
        return named | {name: spoilt_tensor(rng, named[name])}
    wrong = [0, -1, -(2**63), 2**62, 2**70] if type(named[name]) is int else []
    return named | {name: rng.choice([None, "wrong", [], *wrong])}


def attempt(op, named):
    try:
        return outcome(op, named)
    except REFUSALS as error:
        return error


def has_sound_arguments(op, named):
    """Then only its indices can be wrong, for which a GPU gives NaN and no error."""
    with ferrule.use_backend("reference"), ferrule.record():
        return not isinstance(attempt(op, named), Exception)


def assert_close(op, got, expected):
    coarsest = max((ERRORS.get(each.dtype, 0) for each in expected), default=0)
    for tensor, right in zip(got, expected, strict=True):
        assert (tensor.shape, tensor.dtype) == (right.shape, right.dtype)
        if tensor.dtype == torch.float8_e4m3fn and "norm" in op:  # A last bit of the norm can change a code by one.
            assert torch.allclose(tensor.cpu().float(), right.float(), rtol=0.13, atol=2**-9)
        elif tensor.dtype not in FLOATS:
            assert_same_bits([tensor], [right])
        elif not torch.equal(tensor := tensor.cpu(), right):
            finite = right.isfinite()
            assert torch.equal(tensor[~finite].nan_to_num(), right[~finite].nan_to_num())
            error, length = (tensor[finite].double() - right[finite]).norm(), right[finite].double().norm()
            assert error <= ROUNDED_OPERANDS.get(op, coarsest) * max(length, right.numel() ** 0.5)


def check(op, named, is_spoilt, rng, device):
    with ferrule.use_backend("reference"):
        expected = attempt(op, with_tensors(named, torch.clone))
    placed = with_tensors(named, lambda tensor: laid_out(rng, tensor, device))
    got = attempt(op, placed)
    if not isinstance(expected, Exception):
        assert not isinstance(got, Exception), got
        assert_close(op, got, expected)
        return True
    assert is_spoilt, expected
    if isinstance(got, Exception):
        assert "API call failed" not in str(got), got  # PyTorch's words for a fault in the binding.
        assert_same_bits(tensors_in(placed), tensors_in(named))
    else:
        assert device != "cpu", expected
        assert has_sound_arguments(op, named), expected
    return False


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls(device, family):
    accepted = 0
    for seed in range(FIRST_SEED, FIRST_SEED + CALLS):
        rng = random.Random(seed)
        torch.default_generator.manual_seed(seed)
        op, named = family(Dice(rng))
        is_spoilt = rng.random() < 0.3
        named = spoilt(rng, named) if is_spoilt else named
        try:
            accepted += check(op, named, is_spoilt, rng, device)
        except Exception as error:
            described = with_tensors(named, lambda tensor: (tensor.dtype, list(tensor.shape)))
            raise AssertionError(f"seed {seed}: {op}({described})") from error
    assert CALLS < 100 or 0.6 * CALLS < accepted < 0.95 * CALLS
