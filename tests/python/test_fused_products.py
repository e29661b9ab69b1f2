"""The passes that join a product with the ops around it. conformance/cases/fused_matmul.cpp has the kernels' cases."""

# ruff: noqa: B023 - each lambda is called in the iteration that makes it
import random

import pytest
import torch
import torch.nn.functional as F

import ferrule
from any_model import tiny_model
from ferrule import QuantType
from outcomes import assert_same_bits
from tiny_models import original_model, write_gguf


def step_ops(model):
    ids = torch.tensor([[5, 6, 7]], device=model.device)
    with ferrule.trace() as calls:
        model.generate(ids, max_new_tokens=2, eos_token_id=None)
    return [call.op for call in calls if "replay: " in call.kernel and "set-up" not in call.kernel]


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize("qtype", [QuantType.Q4_0, QuantType.BF16])
def test_a_layer_is_five_launches(device, tmp_path, architecture, qtype):
    mixed = [("attn_v", QuantType.Q8_0)] * (qtype == QuantType.Q4_0)
    path = write_gguf(tmp_path / "m.gguf", original_model(architecture), architecture, qtype, exceptions=mixed)
    ops = step_ops(ferrule.load(path, device=device, dtype=torch.bfloat16)[0])
    ends = [(name.split("+")[0] == "rms_norm", name.split("+")[-1]) for name in ops[2:-3]]
    layer = [(True, "rope_write_cache"), (False, "attention"), (False, "multiply_add"), (True, "glu")]
    assert ends == [*layer, (False, "multiply_add")] * 2
    assert ops[-3].startswith("rms_norm+")
    assert ops[-2:] == ["sample", "append_tokens"]


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_routing_joins_the_experts(device, quantize):
    model = ferrule.accelerate(original_model("qwen3moe").to(device), quantize=quantize)
    routed = [name for name in step_ops(model) if "moe_route" in name]
    assert len(routed) == 2
    assert all(name.startswith("moe_route+quantized_moe") and name.endswith("glu") for name in routed)


@pytest.mark.parametrize(("name", "norms"), [("Qwen3ForCausalLM", 2), ("Gemma4ForCausalLM", 3)])
def test_the_norms_of_heads_join_the_rotary_embedding(device, name, norms):
    ops = step_ops(ferrule.accelerate(tiny_model(name).to(device)))
    assert [op for op in ops if "rope_write_cache" in op] == ["rms_norm+" * norms + "rope_write_cache"] * 4


def random_program(rng, x, state, weights):
    """Products among overwrites, slices and aliases, which a pass must not move an op past."""
    values, writable = [x, state], [state]
    for _ in range(rng.randrange(3, 16)):
        a, b = (values[-1] if rng.random() < 0.6 else rng.choice(values) for _ in range(2))
        b, out, (narrow, wide, qtype) = rng.choice([b, rng.choice(values)]), rng.choice(writable), rng.choice(weights)
        is_apart = out is not a
        updates = [
            lambda: out.add_(a.clone()),
            lambda: out.sin_(),
            lambda: out.tanh_(),
            lambda: ferrule.rms_norm(out, None, out=out),
            lambda: is_apart and ferrule.rms_norm(a, None, out=out),
            lambda: is_apart and ferrule.quantized_matmul(a, narrow, qtype, out=out),
            lambda: is_apart and ferrule.multiply_add(out, addend=a, out=out),
        ]
        results = [
            *[lambda: [ferrule.quantized_matmul(a, narrow, qtype)]] * 3,
            lambda: [ferrule.quantized_matmul(each, narrow, qtype) for each in (b, b)],
            lambda: ferrule.quantized_matmul(a, wide, qtype).chunk(2, -1),
            lambda: [ferrule.swiglu(*values[-2:])],
            lambda: [ferrule.glu(a, b, "sigmoid")],
            lambda: [a + b],
            lambda: [b + a],
            lambda: [b * a.tanh()],
            lambda: [F.gelu(a)],
            lambda: [ferrule.rms_norm(a, None)],
            lambda: [ferrule.rms_norm(a, b[0])],
            lambda: ferrule.add_rms_norm(a, b, None),
        ]
        if rng.random() < 0.25:
            rng.choice(updates)()
        else:
            values += rng.choice(results)()
            writable.append(values[-1])
    return values


def test_random_programs_give_the_same_bits_when_fused(device):
    floats = torch.randn(64, 32, device=device) / 6
    weights = [
        (*(ferrule.pack(ferrule.quantize(each, kind), kind) for each in (floats[:32], floats)), kind)
        for kind in ("q4_0", "q8_0")
    ]
    seen = set()
    for seed in range(500):
        start, runs = torch.randn(4, 1 + seed % 3, 32, device=device), []
        for optimizes in (False, True):
            x, state = start[0].clone(), start[1].clone()
            with ferrule.record() as recording:
                results = random_program(random.Random(seed), x, state, weights)
            if optimizes:
                recording.optimize([x], results)
                seen.update(recording.ops)
            runs.append([])
            for values in start[2:]:
                x.copy_(values)
                recording.replay()
                runs[-1] += [each.clone() for each in results]
        assert_same_bits(*runs, seed)
    product = "quantized_matmul"
    assert {f"rms_norm+{product}", f"{product}+multiply_add", f"{product}+swiglu", f"{product}+{product}"} <= seen
