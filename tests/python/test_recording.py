import copy
import gc
import pickle

import numpy as np
import pytest
import torch

import ferrule
from oracles import assert_same


def step(ids, table, weight, state):
    hidden = torch.nn.functional.embedding(ids, table) * 2 + state.to(table.dtype)
    hidden = ferrule.swiglu(*ferrule.quantized_matmul(ferrule.rms_norm(hidden, None), weight, "q8_0").chunk(2, -1))
    state.copy_(hidden.T.contiguous().T)
    return hidden.mul_(hidden)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_has_the_bits_of_the_calls(target, mode):
    if ferrule.runtime.backends.chosen_backend() == "native":
        with pytest.raises(RuntimeError, match="cannot be recorded"), ferrule.record():
            ferrule.rms_norm(torch.empty(2, 8, device=target), None)
        return
    table = torch.randn(9, 64, device=target).bfloat16()
    weight = ferrule.quantize(torch.randn(128, 64, device=target), "q8_0")
    ids = torch.zeros(3, dtype=torch.long, device=target)
    state, expected_state = torch.ones(2, 3, 64, device=target)
    copies = table.clone(), weight.clone()
    with mode(), ferrule.trace() as calls, ferrule.record() as recording:
        result = step(ids, *copies, state)
    assert calls == []
    assert (state == 1).all()

    for tensor in copies:
        tensor.data = torch.zeros_like(tensor)
    gc.collect()
    for count in range(4):
        ids.random_(9)
        with ferrule.trace() as calls:
            recording.replay()
        assert_same(result, step(ids, table, weight, expected_state))
        route = "graph replay: " if target == "cuda" and count > 0 else "replay: "
        assert all(call.kernel.startswith(route) for call in calls)
        assert "swiglu" in [call.op for call in calls]


@pytest.mark.parametrize(
    "foreign",
    [torch.sin, torch.Tensor.long, lambda x: x[0].item(), lambda x: x.add(x, alpha=2), lambda x: x[:1] + x],
)
def test_an_op_that_a_replay_would_miss_is_refused(foreign):
    x = torch.ones(4)
    with pytest.raises(RuntimeError, match="cannot be replayed"), ferrule.record() as recording:
        foreign(ferrule.rms_norm(x, None))
    with pytest.raises(RuntimeError, match="without an error"):
        recording.replay()
    assert_same(ferrule.multiply_add(x, addend=x), x + x)


def test_misuse_and_bad_contents():
    ids, table = torch.tensor([0]), torch.ones(2, 8)
    with ferrule.record() as recording:
        ferrule.quantized_embedding(ids, table, "f32")
        with pytest.raises(RuntimeError, match="in progress"):
            recording.replay()
        with pytest.raises(RuntimeError, match="in progress"), ferrule.record():
            pass
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(recording)
    ids[0] = 2
    with pytest.raises(RuntimeError, match=r"quantized_embedding: ids must be in \[0, 2\), got 2"):
        recording.replay()


def test_a_replay_on_a_side_stream_and_in_the_callers_graph(cuda):
    x, one = torch.zeros(8, device=cuda), torch.ones(8, device=cuda)
    with ferrule.record() as recording:
        x.add_(one)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            recording.replay()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        recording.replay()
    graph.replay()
    assert_same(x, one * 4)


@pytest.mark.parametrize(
    "read",
    [print, torch.Tensor.tolist, np.asarray, np.from_dlpack, pickle.dumps, lambda y: f"{y}", lambda y: y[1:].numpy()],
)
def test_a_result_cannot_be_read_before_it_is_computed(read):
    x, state = torch.ones(2, 4)[0], torch.ones(4)
    with ferrule.record():
        assert x.tolist() == [1, 1, 1, 1]
        for result in (ferrule.rms_norm(x, None), x + x, state.add_(x)):
            with pytest.raises(RuntimeError, match="has no values yet"):
                read(result)
