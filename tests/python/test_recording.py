import copy
import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ferrule
from ferrule.runtime import replay
from ferrule.runtime.recording import NotRecordableError, record_forward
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
    ("name", "action"),
    [
        ("item", lambda x: x[0].item()),
        ("is_nonzero", lambda x: bool(x[0])),
        ("item", lambda x: x.view(x[0].long(), -1)),
        ("item", lambda x: x[: x[0].long()]),
        ("equal", lambda x: torch.equal(x, x)),
        ("tensor", lambda x: torch.tensor([x[0], x[1]])),
        ("nonzero", torch.nonzero),
        ("nonzero", lambda x: torch.where(x > 0)),
        ("index", lambda x: x[x > 0]),
        ("masked_select", lambda x: x.masked_select(x > 0)),
        ("unique", torch.unique),
        ("repeat_interleave", lambda x: x.repeat_interleave(x.long())),
        ("one_hot", lambda x: F.one_hot(x.long())),
        ("tensor_split", lambda x: x.tensor_split(x.long())),
        ("resize_", lambda x: x.resize_(8)),
        ("sin", lambda x: torch.sin(x, out=torch.empty(0))),
    ],
)
@pytest.mark.parametrize("record", [ferrule.record, record_forward])
def test_what_a_replay_cannot_repeat_is_refused(record, name, action):
    x = torch.ones(4)
    with pytest.raises(NotRecordableError, match=f"{name}.*cannot be replayed"), record() as recording:
        action(ferrule.rms_norm(x, None))
    with pytest.raises(RuntimeError, match="without an error"):
        recording.replay()
    assert_same(ferrule.multiply_add(x, addend=x), x + x)


def mutated_constant(x):
    counts = torch.tensor([1.0, 2.0], device=x.device)
    before = x[0, :2] * counts
    counts += x[0, :2]
    return before, counts, torch.tensor([3, 4], device=x.device).add_(1)


def assigned(x):
    y = torch.zeros_like(x)
    y[0] = 1.5
    y[1, 2:4] = x[0, :2]
    y[torch.tensor([2], device=x.device)] = x[:1]
    return y.masked_fill_(x > 1, -2)


def reshaped_in_place(x):
    y = x.sin()
    z = y.cos()
    return y.t_().unsqueeze_(0).exp(), z


def attend(x):
    q = x.view(1, 4, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q * 2, q.cos(), is_causal=True).transpose(1, 2).reshape(4, 8)


PROGRAMS = {
    "pointwise": lambda x: (x.sin(), x.long(), x.add(x, alpha=2), 2 - x, x / 3, x > 0, x.double() * x, 2**x),
    "promotion": lambda x: (x.long() * 1, x.long() * 1.0, x.half() * x[0, 0], x.bfloat16() + 0.1, x.long() // 2),
    "broadcast": lambda x: (x[:1] + x, x[:1] * x[:, :1], x.half() * x, x.bfloat16() * 0.1, -x, x[0, 0] * 2),
    "strides": lambda x: ((x.T * 2).T.view(-1), x.T.sin().T.view(-1), x.T.reshape(-1), x.T.half().T.view(-1)),
    "tuples": lambda x: (*x.topk(3), *x.sort(), *x.max(-1), *torch.var_mean(x, 0), *torch.frexp(x)),
    "lists": lambda x: (torch.cat([x, x.sin()], 1), torch.stack(x.unbind()), *torch.split_copy(x, 2)),
    "reductions": lambda x: (x.sum(), x.mean(-1, True), x.cumsum(0), x.argmax(), (x > 0).sum(0), x.norm(dim=0)),
    "factories": lambda x: (
        torch.arange(4, device=x.device),
        torch.arange(0, 1, 0.25, dtype=torch.float64, device=x.device),
        torch.full((2,), 7, device=x.device),
        torch.ones_like(x, dtype=torch.int32),
        torch.eye(2, device=x.device),
        x.new_zeros(3),
    ),
    "indexing": lambda x: (x[x.argmax(0) % 4], x[:, [0, 2]], x.gather(1, x.argsort()), torch.where(x > 0, x, 0.0)),
    "composites": lambda x: (
        x.softmax(-1),
        x.half().softmax(0, torch.float32),
        F.layer_norm(x, (4, 8)),
        F.linear(x, x.T.contiguous().T, x[0, :4]),
        x[None] @ x.T[None],
        torch.einsum("ab,cb->ac", x, x),
        F.pad(x, (1, 2)),
        F.one_hot(x.argmax(-1), 8),
        F.dropout(x, training=False).repeat_interleave(2, 0),
    ),
    "out": lambda x: (
        torch.sin(x, out=torch.empty_like(x)),
        x.clone().add_(x[0]).clamp_(min=0).index_fill_(0, x.argmax(0), 1),
    ),
    "cpu_scalar": lambda x: (x * torch.tensor(3.0), x + torch.tensor(2.0).sqrt() * 2, x * float(torch.tensor(2.0))),
    "loss": lambda x: (F.binary_cross_entropy(x.sigmoid(), x.cos().abs()),),
    "mutated_constant": mutated_constant,
    "assigned": lambda x: (assigned(x),),
    "reshaped_in_place": reshaped_in_place,
    "attention": lambda x: (attend(x),),
}


def check_program(program, device, mode, optimizes):
    x = torch.randn(4, 8, device=device)
    with mode(), ferrule.record() as recording:
        results = program(x)
    if optimizes:
        recording.optimize([x], results)
    for _ in range(4):
        x.normal_()
        recording.replay()
        torch.testing.assert_close(results, program(x))


@pytest.mark.parametrize("optimizes", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_foreign_ops_are_replayed(name, mode, optimizes):
    check_program(PROGRAMS[name], "cpu", mode, optimizes)


@pytest.mark.parametrize("optimizes", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_foreign_ops_are_replayed_on_cuda(cuda, name, optimizes):
    check_program(PROGRAMS[name], cuda, torch.inference_mode, optimizes)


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


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, lambda y: y[0].item()])
def test_the_internal_form_guards_results_too(read):
    x = torch.ones(4)
    with record_forward(), pytest.raises(NotRecordableError, match="has no values yet"):
        read(x.sin())


def test_an_input_that_python_has_read_is_refused():
    x = torch.ones(4)
    with ferrule.record() as recording:
        y = x * x.tolist()[0]
    with pytest.raises(NotRecordableError, match="tolist has read a tensor that changes"):
        recording.optimize([x], [y])
    recording.replay()
    assert_same(y, x)


def test_foreign_ops_show_in_the_list_and_the_trace(device):
    x, unread = torch.randn(2, 8, device=device), torch.ones(1)
    with ferrule.record() as recording:
        ferrule.rms_norm(x, None).sin().add(x).topk(2)
    assert recording.ops == ["rms_norm", "aten.sin", "multiply_add", "aten.topk"]
    assert recording.foreign_ops == ["aten.sin", "aten.topk"]
    assert (recording.reads(x[1]), recording.reads(unread)) == (["rms_norm", "multiply_add"], [])
    for count in range(3):
        with ferrule.trace() as calls:
            recording.replay()
        route = "graph replay: " if x.is_cuda and count > 0 else "replay: "
        assert [call.op for call in calls] == recording.ops
        assert calls[1] == ferrule.Call("aten.sin", "pytorch", route + "aten.sin")
        assert all(call.kernel.startswith(route) for call in calls)


def test_random_ops_draw_in_each_replay_and_not_before(device):
    x = torch.zeros(64, device=device)

    def draw():
        torch.rand(3, device=device)
        return torch.randn(64, device=device) + torch.rand_like(x), torch.empty_like(x).exponential_()

    torch.manual_seed(0)
    expected = [draw() for _ in range(4)]
    torch.manual_seed(0)
    with ferrule.record() as recording:
        results = draw()
    recording.optimize([], results)
    for each in expected:
        recording.replay()
        torch.testing.assert_close(results, each)


def test_a_foreign_ops_error_reaches_the_caller_and_the_next_replay_works():
    x, index = torch.arange(4.0), torch.tensor([9])
    with ferrule.record() as recording:
        y = (x + x).index_select(0, index) * 2
    with pytest.raises(IndexError):
        recording.replay()
    index[0] = 3
    recording.replay()
    assert y.tolist() == [12]


def test_a_replay_ignores_the_callers_modes():
    x, weight = torch.randn(80, 8), torch.randn(8, 8, requires_grad=True)
    with torch.inference_mode(), ferrule.record() as recording:
        y = F.linear(x, weight).sin()
    with torch.autocast("cpu"):
        recording.replay()
    assert_same(y, F.linear(x, weight).sin().detach())


def test_batch_norm_updates_its_statistics():
    x, norm = torch.randn(4, 8), torch.nn.BatchNorm1d(8)
    original = copy.deepcopy(norm)
    with ferrule.record() as recording:
        norm(x)
    recording.optimize([], [])
    for _ in range(2):
        recording.replay()
        original(x)
    torch.testing.assert_close(norm.state_dict(), original.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_pytorchs_ops_become_ferrules(device, mode, dtype):
    x, weight = torch.randn(2, 16, device=device).to(dtype), torch.randn(16, 16, device=device).to(dtype)

    def program():
        return (
            *(x[0] + x, x[:, :1] * x, x * 0.1, x + 2, -x, x.half(), x.T.contiguous()),
            *(F.linear(x, weight), x[:, None] @ weight.T, x.mm(weight.T), torch.addmm(0 * weight[0], x, weight.T)),
        )

    with mode(), ferrule.record() as recording:
        results = program()
    assert recording.foreign_ops == []
    recording.replay()
    torch.testing.assert_close(results, program())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_and_layer_norm_become_ferrules(device, dtype):
    x = torch.randn(3, 64, device=device).to(dtype)

    def program():
        return (
            *(F.silu(x), x.sigmoid(), F.gelu(x), F.gelu(x, approximate="tanh"), F.relu(x.T), x.clone().tanh_()),
            *(F.layer_norm(x, (64,)), F.layer_norm(x, (64,), x[0], x[1], 0.1)),
        )

    with ferrule.record() as recording:
        results = program()
    assert recording.foreign_ops == []
    recording.replay()
    torch.testing.assert_close(results, program())


def test_recording_pointwise_ops_does_not_import_the_compiler():
    code = (
        "import sys, torch, ferrule\nx = torch.ones(4)\nwith ferrule.record() as step:\n    (x.sin() + x).long() / 2\n"
        "step.replay()\nassert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_foreign_ops_on_a_side_stream_and_in_the_callers_graph(cuda):
    x = torch.zeros(8, dtype=torch.long, device=cuda)
    with ferrule.record() as recording:
        x.add_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            recording.replay()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        recording.replay()
    graph.replay()
    assert (x == 4).all()


@pytest.mark.parametrize("varies", [False, True])
def test_a_graph_holds_a_cpu_scalar_only_if_it_is_constant(cuda, varies):
    x, scale = torch.ones(8, device=cuda), torch.tensor(2.0)
    with ferrule.record() as recording:
        y = x * scale
    recording.optimize([x, scale] if varies else [x], [y])
    for _ in range(4):
        scale += varies
        with ferrule.trace() as calls:
            recording.replay()
        assert_same(y, x * scale)
    assert calls[0].kernel.startswith("replay: " if varies else "graph replay: ")


def test_an_op_that_synchronises_is_replayed_without_a_graph(cuda):
    x, count = torch.eye(4, device=cuda) * 2, torch.zeros(1, device=cuda)
    with ferrule.record() as recording:
        count += 1
        y = torch.linalg.inv(x)
    stream = torch.cuda.current_stream()
    for _ in range(4):
        with ferrule.trace() as calls:
            recording.replay()
    assert calls[0].kernel.startswith("replay: ")
    assert torch.cuda.current_stream() == stream
    assert count.item() == 4
    assert_same(y, x / 4)
    torch.randn(4, device=cuda)


def test_an_interrupted_capture_leaves_the_stream_as_it_was(cuda, monkeypatch):
    x = torch.zeros(8, dtype=torch.long, device=cuda)
    with ferrule.record() as recording:
        x.add_(1)
    recording.replay()
    stream, run = torch.cuda.current_stream(), replay.Part.run

    def interrupted(part):
        run(part)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(replay.Part, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            recording.replay()
    assert torch.cuda.current_stream() == stream
    assert gc.isenabled()
    recording.replay()
    assert (x == 2).all()
