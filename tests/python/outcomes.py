"""Running a call of random_calls.py, and comparing what it gave and what it changed."""

import torch

import ferrule


def tensors_in(named):
    return [value for value in named.values() if isinstance(value, torch.Tensor)]


def with_tensors(named, change):
    return {name: change(value) if isinstance(value, torch.Tensor) else value for name, value in named.items()}


def outcome(op, named):
    """The results, and then the arguments as the op left them."""
    results = getattr(ferrule, op)(**named)
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    return [*results, *tensors_in(named)]


def bits(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def assert_same_bits(got, expected, label=None):
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in expected], label
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(got, expected, strict=True)), label
