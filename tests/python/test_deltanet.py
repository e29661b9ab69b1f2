"""The recurrent ops through Python, beside PyTorch in fp64. The conformance suite has the edges of the kernels."""

import math
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import ferrule
from oracles import assert_same, relative_error

BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", BOUNDS)
each_gate = pytest.mark.parametrize("gates", [[4], [4, 32]], ids=["for heads", "for channels"])
STARTS, SLOTS, HAS_STATE = [0, 70, 71, 71, 74, 77], [3, 0, 1, -1, 4], [True, True, False, True, False]


def tokens(count, dtype=torch.float32, device="cpu", gates=(4,)):
    """q, k, v, g and beta, of which the first three are views of one tensor."""
    q, k, v = torch.randn(count, 8, 32, device=device).to(dtype).split([2, 2, 4], 1)
    return q, k, v, -torch.rand(count, *gates, device=device), torch.rand(count, 4, device=device).to(dtype)


def recurrence(q, k, v, g, beta, state):
    """The results, and the state after each token."""
    q, k = (each.double().repeat_interleave(2, 1) for each in (q, k))
    q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    states = [state.double()]
    for key, value, log_decay, rate in zip(k, v.double(), g.double(), beta.double(), strict=True):
        decayed = states[-1] * log_decay.exp().view(len(log_decay), 1, -1)
        error = value - torch.einsum("hvk,hk->hv", decayed, key)
        states.append(decayed + torch.einsum("h,hv,hk->hvk", rate, error, key))
    states = torch.stack(states[1:])
    return torch.einsum("thvk,thk->thv", states, q) / math.sqrt(32), states


def convolved(history, weight):
    return functional.silu(functional.conv1d(history.double().T, weight.double()[:, None], groups=len(weight)).T)


def mixed_batch(device):
    sequences = [torch.tensor(each, device=device) for each in (STARTS, SLOTS, HAS_STATE)]
    live = [
        (slice(*run), slot, has_state)
        for run, slot, has_state in zip(pairwise(STARTS), SLOTS, HAS_STATE, strict=True)
        if slot >= 0 and run[0] < run[1]
    ]
    return *sequences, live


@each_dtype
@each_gate
def test_the_delta_rule_on_a_mixed_batch(target, dtype, gates):
    inputs, state = tokens(77, dtype, target, gates), torch.randn(5, 4, 32, 32, device=target)
    starts, slots, has_state, live = mixed_batch(target)
    expected, expected_state = torch.zeros(77, 4, 32, device=target).double(), state.double()
    for run, slot, keeps in live:
        expected[run], states = recurrence(*(each[run] for each in inputs), state[slot] * keeps)
        expected_state[slot] = states[-1]
    got = ferrule.gated_delta_rule(*inputs, state, starts, slots, has_initial_state=has_state)
    assert got.dtype == dtype
    assert relative_error(got, expected) < BOUNDS[dtype]
    assert relative_error(state, expected_state) < BOUNDS[dtype]
    assert not got[71:74].any()


@each_dtype
def test_the_convolution_on_a_mixed_batch_in_parts(target, dtype):
    x, weight, state = (torch.randn(shape, device=target).to(dtype) for shape in ((77, 40), (40, 4), (5, 40, 3)))
    starts, slots, has_state, live = mixed_batch(target)
    expected, expected_state = torch.zeros_like(x).double(), state.clone()
    for run, slot, keeps in live:
        history = torch.cat([state[slot].T * keeps, x[run]])
        expected[run], expected_state[slot] = convolved(history, weight), history[-3:].T
    parts = x[:, :16].unflatten(1, (2, 8)), x[:, 16:]
    got = ferrule.causal_conv1d(parts, weight, state, starts, slots, has_initial_state=has_state)
    assert relative_error(got, expected) < BOUNDS[dtype]
    assert torch.equal(state, expected_state)


@each_gate
def test_raw_gates(target, gates):
    q, k, v, a, b = tokens(9, device=target, gates=gates)
    a_log, dt_bias = torch.randn(4, device=target), torch.randn(gates, device=target)
    g = -a_log.exp()[:, None] * functional.softplus(a + dt_bias).view(9, 4, -1)
    state, starts = torch.zeros(1, 4, 32, 32, device=target), torch.tensor([0, 9], device=target)
    expected, _ = recurrence(q, k, v, g, b.sigmoid(), state[0])
    got = ferrule.gated_delta_rule(q, k, v, a, b, state, starts, a_log=a_log, dt_bias=dt_bias)
    assert relative_error(got, expected) < 1e-5


@pytest.mark.parametrize("accepted", [1, 2, 4])
def test_rejected_drafts_leave_no_trace(target, accepted):
    inputs, x, weight = tokens(8, device=target), torch.randn(8, 24, device=target), torch.randn(24, 4, device=target)
    memory, window = torch.zeros(4, 4, 32, 32, device=target), torch.zeros(1, 24, 6, device=target)
    starts, slots = torch.tensor([0, 4], device=target), torch.tensor([[2, 0, 3, 1]], device=target)
    for run, count in ((slice(4), 1), (slice(4, 8), accepted)):
        counts = torch.tensor([count], device=target)
        ruled = ferrule.gated_delta_rule(*(each[run] for each in inputs), memory, starts, slots, num_accepted=counts)
        mixed = ferrule.causal_conv1d(x[run], weight, window, starts, num_accepted=counts)
    kept = [*range(accepted), *range(4, 8)]
    assert relative_error(ruled, recurrence(*(each[kept] for each in inputs), memory[0] * 0)[0][-4:]) < 1e-5
    assert relative_error(mixed, convolved(functional.pad(x[kept], (0, 0, 3, 0)), weight)[-4:]) < 1e-5


@pytest.mark.filterwarnings("ignore:Ferrule runs")
@pytest.mark.parametrize("backend", ["cpu", "native"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.zeros(3, 3, 32)}, "v"),
        ({"g": torch.zeros(3, 2)}, "g must"),
        ({"state": torch.ones(2, 4, 32, 16)}, "state must"),
        ({"a_log": torch.zeros(4)}, "dt_bias"),
        ({"cu_seqlens": torch.tensor([0, 1, 4])}, "cu_seqlens must rise"),
        ({"cu_seqlens": torch.tensor([0.0, 3.0])}, "cu_seqlens must"),
        ({"slots": torch.tensor([0, 2])}, "slots must be below 2"),
        ({"slots": torch.tensor([[0, 1], [-1, -1]]), "num_accepted": torch.tensor([3, 1])}, "num_accepted must"),
    ],
)
def test_bad_arguments_leave_the_state_alone(backend, change, message):
    arguments = dict(zip(("q", "k", "v", "g", "beta"), tokens(3), strict=True))
    arguments |= {"state": torch.ones(2, 4, 32, 32), "cu_seqlens": torch.tensor([0, 1, 3])} | change
    errors = ValueError, RuntimeError, IndexError
    with ferrule.use_backend(backend), pytest.raises(errors, match=f"gated_delta_rule: .*{message}"):
        ferrule.gated_delta_rule(**arguments)
    assert (arguments["state"] == 1).all()


def layer(x, weight, window, memory, starts):
    q, k, v = ferrule.causal_conv1d(x, weight, window, starts).unflatten(1, (8, 32)).split([2, 2, 4], 1)
    return ferrule.gated_delta_rule(q, k, v, x[:, :4], x[:, 4:8], memory, starts, a_log=weight[0], dt_bias=weight[1])


def layer_arguments(device, dtype=torch.float32, count=5):
    torch.manual_seed(0)
    x, weight, window = (torch.randn(shape, device=device).to(dtype) for shape in ((count, 256), (256, 4), (2, 256, 3)))
    return x, weight, window, torch.randn(2, 4, 32, 32, device=device), torch.tensor([0, 1, count], device=device)


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_on(device, compiles):
    plain, watched = layer_arguments(device), layer_arguments(device)
    watched[0].requires_grad_()
    got = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer)(*watched)
    assert_same(got.detach(), layer(*plain))
    assert_same(watched[2], plain[2])
    assert_same(watched[3], plain[3])
    with pytest.raises(RuntimeError, match="inference only"):
        got.sum().backward()


def assert_follows_new_lengths(replay, got, recorded, plain):
    for middle in (1, 150, 0, 199):
        recorded[4][1] = plain[4][1] = middle
        replay()
        assert_same(got, layer(*plain))
        assert_same(recorded[3], plain[3])


def test_a_recording_follows_new_lengths(device):
    recorded, plain = (layer_arguments(device, torch.bfloat16, 200) for _ in range(2))
    with ferrule.record() as recording:
        got = layer(*recorded)
    assert_follows_new_lengths(recording.replay, got, recorded, plain)


def test_a_graph_follows_new_lengths(cuda):
    recorded, plain = (layer_arguments(cuda, torch.bfloat16, 200) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layer(*recorded)
    assert_follows_new_lengths(graph.replay, got, recorded, plain)
