"""Threads, streams, forks, and errors after which the next call must work."""

import inspect
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import ferrule
from outcomes import assert_same_bits, outcome, with_tensors
from random_calls import FAMILIES, Dice
from tiny_models import original_model

FORK = """
import os, signal, torch, ferrule
torch.set_num_threads(2)
x = torch.randn(2048, 1024)
before = ferrule.rms_norm(x, None)
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int(not torch.equal(ferrule.rms_norm(x, None), before)))
assert os.waitpid(child, 0)[1] == 0
assert torch.equal(ferrule.rms_norm(x, None), before)
"""


def test_eight_threads_on_streams_of_their_own_give_the_serial_bits(device):
    calls = [family(Dice(random.Random(seed))) for seed in range(20) for family in FAMILIES]
    weight = ferrule.quantize(torch.randn(512, 1024), "q4_k")
    calls += [("quantized_matmul", {"x": torch.randn(n, 1024), "weight": weight, "qtype": "q4_k"}) for n in (1, 9, 700)]

    def run_all(order):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            done = {
                i: outcome(calls[i][0], with_tensors(calls[i][1], lambda tensor: tensor.to(device, copy=True)))
                for i in random.Random(order).sample(range(len(calls)), len(calls))
            }
            return [tensor.cpu() for i in sorted(done) for tensor in done[i]]

    serial = run_all(0)
    with ThreadPoolExecutor(8) as pool:
        for got in pool.map(run_all, range(1, 9)):
            assert_same_bits(got, serial)


def test_a_forked_child_has_threads_that_work():
    assert subprocess.run([sys.executable, "-c", FORK], check=False).returncode == 0


def test_out_of_memory_is_an_error_and_the_next_call_works(device):
    row = torch.ones(64, device=device)
    with pytest.raises(RuntimeError, match="out of memory"):
        ferrule.rms_norm(row.expand(2**50, 64), None)
    # The result is small here, and the workspace for a dense copy of the cache is not.
    cache, lengths = row[:1].expand(1, 64, 2**30, 64), torch.ones(1, dtype=torch.long, device=device)
    with pytest.raises(RuntimeError, match="out of memory"):
        ferrule.attention(row.expand(1, 1, 64, 64), cache, cache, lengths)
    assert torch.equal(ferrule.rms_norm(row, None, 0), row)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_ctrl_c_anywhere_in_generate_leaves_the_model_whole(device, architecture):
    model = ferrule.accelerate(original_model(architecture).to(device), quantize="q8_0")
    ids, options = torch.tensor([[5, 6, 7]], device=device), {"max_new_tokens": 4, "eos_token_id": None}
    expected = model.generate(ids, **options)

    def interrupt_after(count):
        """Calls of the package's functions, of which the result says how many there were."""
        seen = 0

        def watch(frame, event, argument):
            nonlocal seen
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # Python ignores what its closing raises.
            if event == "call" and not is_generator and frame.f_globals.get("__name__", "").startswith("ferrule."):
                seen += 1
                if seen == count:
                    signal.default_int_handler(signal.SIGINT, frame)

        sys.setprofile(watch)
        try:
            model.generate(ids, **options)
        finally:
            sys.setprofile(None)
        return seen

    for count in random.Random(0).sample(range(1, interrupt_after(0)), 25):
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(count)
        with ferrule.trace() as calls:
            assert torch.equal(model.generate(ids, **options), expected)
        assert "replay: " in calls[-1].kernel


def test_an_interrupt_at_any_instruction_leaves_the_thread_as_it_was():
    x, modes = torch.ones(4), (torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack)
    traces = []

    def work():
        with ferrule.use_backend("reference"), ferrule.trace() as calls, ferrule.record():
            traces.append(calls)
            ferrule.rms_norm(x, None).add_(x)

    def interrupt_at(count):
        seen = 0

        def watch(frame, event, argument):
            nonlocal seen
            # Python takes no interrupt between a `with` block and the call of its exit.
            if frame.f_code is work.__code__ or not frame.f_globals.get("__name__", "").startswith("ferrule"):
                return None
            frame.f_trace_opcodes = True
            seen += 1
            if seen == count:
                raise KeyboardInterrupt
            return watch

        sys.settrace(watch)
        try:
            work()
        finally:
            sys.settrace(None)
        return seen

    interrupt_at(0)
    kept = []  # As a notebook keeps the last traceback, and with it every frame.
    for count in range(1, interrupt_at(0)):
        with pytest.raises((KeyboardInterrupt, RuntimeError)) as caught:
            interrupt_at(count)
        kept.append(caught)
        assert torch.is_grad_enabled()
        assert [depth() for depth in modes] == [0, 0]
        with ferrule.trace() as calls:
            assert ferrule.rms_norm(x, None, 0).sin().tolist() == x.sin().tolist()
        assert calls[0].backend == "cpu"
    assert not any(traces)
