"""Ferrule within the loaders of Transformers and Diffusers."""

import gguf
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import ferrule
import oracles
from ferrule import PackedWeight, QuantType
from gguf_families import IDS, family_model, logits_of, quantized_file, save_checkpoint
from oracles import relative_error
from tiny_models import finish


@pytest.mark.parametrize("name", ["llama scaled", "qwen3_moe", "gemma3_text", "phi3", "gpt2", "qwen3_5_text"])
def test_a_gguf_file_stays_packed(device, tmp_path, name):
    path = quantized_file(family_model(name), tmp_path, "q4_0")
    options = {"gguf_file": path.name, "quantization_config": ferrule.FerruleConfig(), "device_map": device}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    expected, _ = ferrule.load(path, device=device)
    assert isinstance(model.lm_head.weight, PackedWeight)
    assert model.get_memory_footprint() == expected.get_memory_footprint()
    assert torch.equal(logits_of(model), logits_of(expected))
    ids = torch.tensor([IDS], device=device)
    assert torch.equal(model.generate(ids, max_new_tokens=5), expected.generate(ids, max_new_tokens=5))


def test_a_checkpoint_is_quantised(tmp_path):
    save_checkpoint(family_model("mixtral"), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=ferrule.FerruleConfig("q4_0"))
    assert torch.equal(logits_of(model), logits_of(ferrule.load(tmp_path, quantize="q4_0", device="cpu")[0]))
    model.save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match="has no tokenizer"):
        assert torch.equal(logits_of(ferrule.load(tmp_path / "saved", device="cpu")[0]), logits_of(model))


def test_what_is_refused(tmp_path):
    path, config = quantized_file(family_model("llama"), tmp_path, "q8_0"), ferrule.FerruleConfig()
    with pytest.raises(ValueError, match="needs a gguf_file, or a type"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint", quantization_config=config)
    with pytest.raises(ValueError, match="loads as a causal language model"):
        AutoModel.from_pretrained(tmp_path, gguf_file=path.name, quantization_config=config)
    with pytest.raises(ValueError, match="quantize must be one of"):
        ferrule.FerruleConfig("q9")


def test_the_gguf_layers_of_diffusers_run_in_ferrule(device, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 4}
    inputs = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)}
    original = diffusers.FluxTransformer2DModel(**sizes, **inputs)
    original.save_config(tmp_path)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "flux")
    for name, values in original.state_dict().items():
        qtype = QuantType.Q4_0 if values.dim() == 2 else QuantType.F32
        writer.add_tensor(name, oracles.quantize(values, qtype).numpy(), raw_dtype=gguf.GGMLQuantizationType(qtype))
    finish(writer)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    model = type(original).from_single_file(str(tmp_path / "m.gguf"), config=str(tmp_path), quantization_config=config)
    arguments = torch.randn(1, 6, 32), torch.randn(1, 5, 32), torch.randn(1, 32), torch.ones(1)
    arguments = [each.to(device) for each in (*arguments, torch.rand(6, 3), torch.rand(5, 3))]
    with torch.no_grad():
        expected = model.to(device)(*arguments).sample
        ferrule.accelerate(model)
        with ferrule.trace() as calls:
            assert relative_error(model(*arguments).sample, expected) < 0.03
    linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    assert all(isinstance(each.weight, PackedWeight) for each in linears)
    assert sum("matmul" in call.op for call in calls) > len(linears) / 2
