# ruff: noqa: B023 - each lambda is called in the iteration that makes it
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

import ferrule
from oracles import assert_same
from outcomes import assert_same_bits, bits, outcome, tensors_in, with_tensors
from random_calls import FAMILIES, Dice


def optimized(program, *inputs):
    with ferrule.record() as recording:
        results = program()
    recording.optimize(inputs, results)
    return recording, results


def test_dead_ops_go_with_their_memory():
    x, state = torch.randn(2, 8), torch.zeros(8)
    with ferrule.record() as recording:
        dead = (x + x).sin()
        state += x[0]
        y = x.cos()
    memory = weakref.ref(dead.untyped_storage())
    del dead
    assert memory() is not None
    recording.optimize([x], [y])
    assert memory() is None
    assert recording.ops == ["multiply_add", "aten.cos"]
    recording.replay()
    assert_same(state, x[0])
    with pytest.raises(RuntimeError, match="only once"):
        recording.optimize([x], [y])


def test_constant_ops_run_once(device):
    x, weight = torch.randn(2, 8, device=device), torch.randn(8, device=device)

    def program():
        return [x * (weight + 1).sin()]

    recording, (y,) = optimized(program, x)
    assert (recording.ops, recording.foreign_ops) == (["multiply_add"], [])
    assert recording.reads(weight) == ["multiply_add"]
    for count in range(3):
        x.normal_()
        with ferrule.trace() as calls:
            recording.replay()
        assert [call.kernel.startswith("replay: set-up: ") for call in calls] == [True, True, False][2 * (count > 0) :]
        assert_same(y, program()[0])


def test_a_buffer_that_is_read_between_its_writes_is_not_hoisted():
    x = torch.randn(8)

    def program():
        steps = torch.ones(8)
        first = x * steps
        steps += 1
        return first, x * steps

    recording, results = optimized(program, x)
    for _ in range(2):
        recording.replay()
        assert_same_bits(results, program())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_addition_is_fused_with_the_norm_of_its_sum(device, dtype):
    x, residual = torch.randn(2, 1, 3, 64, device=device).to(dtype)
    weight = torch.randn(64, device=device)

    def program():
        total = x + residual
        return total.sin(), ferrule.rms_norm(total.view(3, 64), weight, eps=0.1), total

    recording, results = optimized(program, x)
    assert recording.ops == ["add_rms_norm", "aten.sin"]
    with ferrule.trace() as calls:
        recording.replay()
    assert calls[0].kernel.startswith("replay: fused multiply_add + rms_norm: ")
    torch.testing.assert_close(results, program())


@pytest.mark.parametrize(
    ("program", "ops"),
    [
        (lambda gate, up: [F.silu(gate) * up.sin()], ["aten.sin", "glu"]),
        (lambda gate, up: [up * F.gelu(gate)], ["glu"]),
        (lambda gate, up: [gate.sigmoid().mul_(up[0])], ["glu"]),
        (lambda gate, up: [kept := F.silu(gate), kept * up], ["activation", "multiply_add"]),
        (lambda gate, up: [(read := F.silu(gate)) * up, read.sin()], ["activation", "multiply_add", "aten.sin"]),
        (lambda gate, up: [F.silu(gate[0]) * up], ["activation", "multiply_add"]),
        (
            lambda gate, up: [F.silu(y := gate.sin()) * y.cos_()],
            ["aten.sin", "activation", "aten.cos_", "multiply_add"],
        ),
    ],
)
def test_an_activation_is_fused_with_its_only_reader(device, program, ops):
    gate, up = torch.randn(2, 3, 64, device=device)
    recording, results = optimized(lambda: program(gate, up), gate)
    assert recording.ops == ops
    recording.replay()
    torch.testing.assert_close(results, program(gate, up))


def random_program(rng, tensors):
    """Mixes overwrites, partial writes and aliases with the patterns that the passes look for."""
    values = list(tensors)
    writable = [tensors[-1]]
    for _ in range(rng.randrange(2, 14)):
        a, b = (values[-1] if rng.random() < 0.5 else rng.choice(values) for _ in range(2))
        b, out, row = rng.choice([b, rng.choice(values)]), rng.choice(writable), rng.randrange(4)
        updates = [
            lambda: out.add_(a),
            lambda: out.mul_(0.5),
            lambda: out.sin_(),
            lambda: out.tanh_(),
            lambda: out.mul_(a),
            lambda: out[row].copy_(a[row]),
            lambda: out[:, row].fill_(row),
            lambda: ferrule.rms_norm(a, None, out=out),
            lambda: ferrule.multiply_add(a, addend=b, out=out),
        ]
        results = [
            lambda: a + b,
            lambda: a + b,
            lambda: a + b[row],
            lambda: a * b,
            lambda: b * a,
            lambda: F.silu(a),
            lambda: a.sigmoid(),
            lambda: a.cos(),
            lambda: a.sort().values,
            lambda: ferrule.rms_norm(a, None),
            lambda: ferrule.rms_norm(a, b[row]),
            lambda: torch.ones(4, 8),
            lambda: torch.tensor([[float(row)] * 8] * 4),
        ]
        if rng.random() < 0.3:
            rng.choice(updates)()
        else:
            values.append(rng.choice(results)())
            writable.append(values[-1])
    return [values[-1], rng.choice(values)]


def test_random_programs_give_the_same_results_when_optimised():
    seen = set()
    for seed in range(400):
        torch.manual_seed(seed)
        start, inputs = torch.randn(3, 4, 8), torch.randn(3, 4, 8)
        runs = []
        for optimizes in (False, True):
            x, weight, state = (each.clone() for each in start)
            with ferrule.record() as recording:
                results = random_program(random.Random(seed), [x, weight, state])
            if optimizes:
                recording.optimize([x], results)
                seen.update(recording.ops)
            runs.append([])
            for values in inputs:
                x.copy_(values)
                recording.replay()
                runs[-1] += [each.clone() for each in (*results, state)]
        torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4, msg=lambda text, seed=seed: f"seed {seed}: {text}")
    assert {"add_rms_norm", "glu"} <= seen


@pytest.mark.parametrize("family", FAMILIES)
def test_every_op_declares_what_it_reads_and_writes(family):
    for seed in range(100):
        torch.manual_seed(seed)
        op, named = family(Dice(random.Random(seed)))
        named = with_tensors(named, torch.clone)
        expected = outcome(op, with_tensors(named, torch.clone))
        if not all(each.numel() for each in expected):
            continue
        with ferrule.record() as recording:
            outcome(op, named)
        for name, value in named.items():
            assert not isinstance(value, torch.Tensor) or recording.reads(value), (seed, op, name)

        # An op that hid a write would be removed as dead, if that write were the only one that mattered.
        arguments = tensors_in(named)
        before = [None] * (len(expected) - len(arguments)) + arguments
        for index, (old, new) in enumerate(zip(before, expected, strict=True)):
            if old is None or not torch.equal(bits(old), bits(new)):
                with ferrule.record() as recording:
                    kept = outcome(op, with_tensors(named, torch.clone))[index]
                recording.optimize(arguments, [kept])
                recording.replay()
                assert_same_bits([kept], [new], (seed, op, index))
