import pytest
import torch

import ferrule
import oracles
from ferrule import QuantType, compat
from oracles import BLOCK_TYPES, assert_same, relative_error


def expected_moe(x, values, ids):
    rows = x.cpu().double() if x.dim() == 3 else x.cpu().double().unsqueeze(1).expand(-1, ids.shape[1], -1)
    every = torch.einsum("tck,enk->tcen", rows, values.double())
    return (every * (ids.cpu()[..., None] == torch.arange(len(values)))[..., None]).sum(2)


@pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_every_type(target, qtype):
    weight = oracles.usual_bytes(qtype, 6, 40, 512)
    values = oracles.dequantize(weight, qtype)
    packed = ferrule.pack(weight.to(target), qtype)
    for x, stored in ((torch.randn(2, 512), packed), (torch.randn(60, 3, 512), weight.to(target))):
        ids = torch.randint(-1, 6, (len(x), 3))
        y = ferrule.quantized_moe(x.to(target), stored, qtype, ids.to(target))
        assert relative_error(y, expected_moe(x, values, ids)) < 0.012
        assert not y.cpu()[ids < 0].any()


def test_an_id_past_the_experts(target):
    weight = ferrule.quantize(torch.ones(2, 4, 32, device=target), "q4_0")
    x, ids = torch.ones(1, 32, device=target), torch.tensor([[1, 2, -5]], device=target)
    with ferrule.trace() as calls:
        ferrule.dequantize(weight, "q4_0")
    if target == "cpu" and calls[0].backend != "sycl":
        with pytest.raises(RuntimeError, match="quantized_moe: expert_ids must be below 2, got 2"):
            ferrule.quantized_moe(x, weight, "q4_0", ids)
    else:
        assert_same(ferrule.quantized_moe(x, weight, "q4_0", ids)[0, :, 0].round(), torch.tensor([32, torch.nan, 0]))


def test_fake_results_have_the_dtype_of_x():
    with torch._subclasses.FakeTensorMode():
        weight, ids = torch.empty(4, 5, 34, dtype=torch.uint8), torch.empty(3, 2, dtype=torch.int32)
        y = ferrule.quantized_moe(torch.empty(3, 32, dtype=torch.bfloat16), weight, "q8_0", ids)
    assert (y.shape, y.dtype) == ((3, 2, 5), torch.bfloat16)


def aligned_blocks(ids, block, experts):
    """What vLLM's `moe_align_block_size` gives, with junk past the count."""
    pairs, owners = [], []
    for expert in range(experts):
        own = (ids.flatten() == expert).nonzero().flatten().tolist()
        pairs += own + [ids.numel()] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    room = ids.numel() + experts * (block - 1)
    lists = pairs + [0] * (room - len(pairs)), owners + [99] * (-(-room // block) - len(owners)), [len(pairs)]
    return [torch.tensor(values, dtype=torch.int32, device=ids.device) for values in lists]


@pytest.mark.parametrize("block", [compat.ggml_moe_get_block_size("q8_0"), 8])
def test_vllm_spellings(device, block):
    weight = ferrule.quantize(torch.randn(5, 32, 32, device=device), "q8_0")
    x, ids = torch.randn(9, 32, device=device).half(), torch.randint(5, (9, 2), device=device, dtype=torch.int32)
    up = ferrule.quantized_moe(x, weight, "q8_0", ids)
    down = ferrule.quantized_moe(up, weight, "q8_0", ids).view(18, 32)
    up = up.view(18, 32)
    assert_same(compat.ggml_moe_a8_vec(x, weight, ids, 2, 8, 32, 9), up)
    assert_same(compat.ggml_moe_a8_vec(up, weight, ids, 1, 8, 32, 18), down)
    assert_same(compat.ggml_moe_a8(x, weight, *aligned_blocks(ids, block, 5), 8, 32, 2, 9), up)
    assert_same(compat.ggml_moe_a8(up, weight, *aligned_blocks(ids, block, 5), 8, 32, 1, 18), down)
    with pytest.raises(ValueError, match=r"tokens \* top_k must be the 18 ids, got 9 \* 3"):
        compat.ggml_moe_a8_vec(x, weight, ids, 3, 8, 32, 9)


@pytest.mark.parametrize("qtype", [QuantType.Q4_K, QuantType.F16], ids=lambda kind: kind.name)
def test_1024_experts_and_65536_tokens_in_a_graph(cuda, qtype):
    weight = ferrule.quantize(torch.randn(1024, 96, 1024, device=cuda), qtype)
    x, ids = torch.randn(65536, 1024, device=cuda).bfloat16(), torch.zeros(65536, 8, dtype=torch.int32, device=cuda)
    out = x.new_empty(65536, 8, 96)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        ferrule.quantized_moe(x, weight, qtype, ids, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20
    ids.random_(1024)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert torch.equal(out, first)
    expected = torch.einsum("tk,tcnk->tcn", x[::257].float(), ferrule.dequantize(weight[ids[::257].long()], qtype))
    assert relative_error(out[::257], expected) < 0.005


def test_more_tokens_than_one_pass_of_the_cpu_holds():
    weight = ferrule.quantize(torch.randn(7, 16, 2048), "q8_0")
    x, ids = torch.randn(101, 2048).bfloat16().repeat(450, 1), torch.randint(-1, 7, (101 * 450, 2))
    y = ferrule.quantized_moe(x, weight, "q8_0", ids)
    assert relative_error(y[::97], expected_moe(x[::97], ferrule.dequantize(weight, "q8_0"), ids[::97])) < 0.01
