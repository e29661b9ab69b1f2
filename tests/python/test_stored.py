"""What earlier releases stored still opens. stored/README.md describes the files."""

from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM

import ferrule
from oracles import assert_same, relative_error

RELEASE = Path(__file__).parent / "stored/5abf548"
WRITTEN_WITH = Version("5.27")
NAMES = ["llama", "gemma3", "qwen3moe", "deepseek_v3", "qwen35moe", "qwen3_next", "qwen3moe_float", "qwen35_tiled"]
IDS = torch.tensor([[1, 5, 9, 33]])
GREEDY = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


def folder_of(name):
    return RELEASE if name == "llama" else RELEASE / name


def unpickle(path):
    try:
        return torch.load(path, weights_only=False, pickle_module=ferrule.migrate)
    except (AttributeError, ImportError) as error:
        # A model's pickle names classes of Transformers and of its dependencies, too.
        if Version(transformers.__version__) < WRITTEN_WITH and "ferrule" not in str(error):
            pytest.skip(f"Transformers {transformers.__version__} cannot open a pickle from {WRITTEN_WITH}: {error}")
        raise


def from_state_dict(name):
    folder = folder_of(name)
    if (folder / "model.gguf").exists():
        model, _ = ferrule.load(folder / "model.gguf", device="cpu", dtype="float32")
        # Otherwise the file's own weights would give the right logits.
        model.load_state_dict(
            {key: value if "tiling" in key else value * 0 for key, value in model.state_dict().items()}
        )
    else:
        original = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
        model = ferrule.accelerate(original, quantize=None if name.endswith("float") else "q8_0")
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    return model


def assert_stored_logits(got, name, tokens=slice(None)):
    expected = torch.load(folder_of(name) / "expected.pt")["logits"][:, tokens]
    # Back ends round the activations of a quantised product differently.
    assert relative_error(got, expected) < (1e-4 if name.endswith("float") else 0.04)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict(device, name):
    assert_stored_logits(from_state_dict(name).to(device)(IDS.to(device)).logits, name)


@pytest.mark.parametrize("name", NAMES)
def test_a_whole_model(device, name, tmp_path):
    torch.save(unpickle(folder_of(name) / "model.pt"), tmp_path / "again.pt")
    model, ids = torch.load(tmp_path / "again.pt", weights_only=False).to(device), IDS.to(device)
    logits, generated = model(ids).logits, model.generate(ids, **GREEDY)
    assert_stored_logits(logits, name)
    assert_stored_logits(generated.logits[0], name, -1)
    expected = from_state_dict(name).to(device).generate(ids, **GREEDY)
    assert_same(generated.sequences, expected.sequences)
    assert relative_error(torch.cat(generated.logits), torch.cat(expected.logits)) < 1e-4


def test_a_packed_weight():
    weight = unpickle(RELEASE / "packed.pt")
    assert weight.qtype == ferrule.QuantType.Q4_0
    product = ferrule.quantized_matmul(torch.ones(1, 64), weight, "q4_0")
    assert relative_error(product, torch.load(RELEASE / "expected.pt")["product"]) < 1e-3
