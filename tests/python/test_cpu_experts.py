"""A model that is larger than its GPU keeps some layers' experts on the CPU."""

import pickle

import pytest
import torch

import ferrule
from ferrule.transformers.loading import offload
from oracles import relative_error
from tiny_models import original_model, write_gguf

SOURCES = ["gguf", "checkpoint", "quantised checkpoint"]


def loader(folder, source, device):
    original = original_model("qwen3moe", num_hidden_layers=4, num_experts=16, moe_intermediate_size=128)
    path = write_gguf(folder / "m.gguf", original, "qwen3moe", ferrule.QuantType.Q8_0)
    if source != "gguf":
        ferrule.load(path, device="cpu")[1].save_pretrained(path := folder / "checkpoint")
        original.save_pretrained(path)
    options = {"device": device, "dtype": torch.float32, "quantize": "q8_0" if "quantised" in source else None}
    return lambda **named: ferrule.load(path, **options, **named)[0]


def on_cpu(model):
    return [getattr(layer.mlp.experts, "stays_on_cpu", False) for layer in model.model.layers]


def logits(model):
    ids = torch.tensor([[5, 6, 7], [9, 9, 3]], device=model.device)
    forced = {"sequence_bias": [[[9], 50.0]], "max_new_tokens": 6, "eos_token_id": None}
    with ferrule.trace() as calls:
        output = model.generate(ids, return_dict_in_generate=True, output_logits=True, **forced)
    return torch.stack(output.logits), sum(call.op == "ferrule_host.cpu_experts" for call in calls)


@pytest.mark.parametrize("source", SOURCES)
def test_the_results_are_the_same_and_the_steps_are_replayed(device, tmp_path, source):
    load = loader(tmp_path, source, device)
    expected, _ = logits(load())
    model = load(cpu_experts=3)
    for each in (model, pickle.loads(pickle.dumps(model)).to(device)):
        assert on_cpu(each) == [True, True, True, False]
        assert each.model.layers[0].mlp.experts.down_proj.shared.packed.device.type == "cpu"
        got, round_trips = logits(each)
        assert relative_error(got, expected) < (1e-5 if source == "checkpoint" else 2e-2)
        assert round_trips == 3 * 5


@pytest.mark.parametrize("source", SOURCES)
def test_as_few_layers_stay_as_the_free_memory_allows(device, tmp_path, monkeypatch, caplog, source):
    load = loader(tmp_path, source, device)
    whole = load()
    assert on_cpu(whole) == [False] * 4
    layer = 3 * 16 * 128 * 64 * (4 if source == "checkpoint" else 34 / 32)
    monkeypatch.setattr(offload, "_RESERVED_BYTES", int(layer))
    monkeypatch.setattr(offload, "_RESERVED_SHARE", 1)
    for spare, count in ((1.2, 0), (0.8, 1), (-0.5, 2), (-2.7, 4)):
        monkeypatch.setattr(
            offload, "free_bytes", lambda _, spare=spare: int(whole.get_memory_footprint() + spare * layer)
        )
        assert on_cpu(load()) == [True] * count + [False] * (4 - count)
    assert "the experts of 2 of 4 layers stay on the CPU" in caplog.text
    assert on_cpu(load(cpu_experts=0)) == [False] * 4
    with pytest.raises(ValueError, match="cpu_experts must be"):
        load(cpu_experts=-1)
