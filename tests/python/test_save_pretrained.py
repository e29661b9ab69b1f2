"""`save_pretrained` of a quantised model. test_gguf_architectures.py saves every architecture."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import ferrule
from ferrule.transformers import packed_checkpoint
from gguf_families import family_model, logits_of, save_checkpoint
from oracles import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")


def assert_same_state(model, other):
    own, read = model.state_dict(), other.state_dict()
    assert own.keys() == read.keys()
    assert all(each.dtype == read[key].dtype and torch.equal(each, read[key]) for key, each in own.items())


@pytest.fixture
def saved(tmp_path):
    model = ferrule.accelerate(family_model("llama"), quantize="q4_0")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "gpt_oss", "deepseek_v3", "llama4_text"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_bits_come_back(monkeypatch, device, tmp_path, name, dtype):
    monkeypatch.setattr(packed_checkpoint, "_SHARD_BYTES", 50_000)
    checkpoint = save_checkpoint(family_model(name), tmp_path / "floats", "{{ messages[0].content }}")
    model, tokenizer = ferrule.load(checkpoint, quantize="q4_k_m", device=device, dtype=dtype)
    model.generation_config.top_k = 7
    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    again, read = ferrule.load(tmp_path / "saved", device=device, dtype=dtype)
    assert_same_state(model, again)
    assert torch.equal(logits_of(again), logits_of(model))
    assert again.num_parameters() == model.num_parameters()
    assert (again.generation_config.top_k, read.chat_template) == (7, tokenizer.chat_template)


def test_a_folder_of_the_first_format_opens():
    folder = Path(__file__).parent / "stored/save_pretrained"
    with ferrule.use_backend("reference"):
        assert (
            relative_error(logits_of(ferrule.load(folder, device="cpu")[0])[-1], torch.load(folder / "logits.pt"))
            < 1e-5
        )


def test_a_skipped_layer_stays_in_floats(tmp_path):
    model = ferrule.accelerate(family_model("llama"), quantize="q8_0", skip=["lm_head", "layers.1.mlp"])
    model.save_pretrained(tmp_path)
    assert_same_state(model, ferrule.load(tmp_path, device="cpu")[0])


def test_a_folder_is_replaced_whole_or_not_at_all(monkeypatch, tmp_path, saved):
    other = ferrule.accelerate(family_model("qwen2"), quantize="q8_0")
    with monkeypatch.context() as patch:
        patch.setattr(type(other.generation_config), "to_json_file", lambda *_: (tmp_path / "absent").read_text())
        with pytest.raises(FileNotFoundError):
            other.save_pretrained(tmp_path)
    assert_same_state(saved, ferrule.load(tmp_path, device="cpu")[0])
    other.save_pretrained(tmp_path)
    assert_same_state(other, ferrule.load(tmp_path, device="cpu")[0])
    assert len(list(tmp_path.iterdir())) == 4
    assert len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1


def test_a_checkpoint_of_floats_is_not_replaced(tmp_path):
    model, _ = ferrule.load(save_checkpoint(family_model("llama"), tmp_path), quantize="q8_0")
    with pytest.raises(FileExistsError, match="save to another folder"):
        model.save_pretrained(tmp_path)


@pytest.mark.usefixtures("saved")
def test_transformers_does_not_take_the_blocks_for_floats(tmp_path):
    with pytest.raises((OSError, ValueError), match=r"model\.safetensors|ferrule\.load"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda config: config["quantization_config"].update(format=2), "saved in format 2"),
        ("config.json", lambda config: config.update(intermediate_size=128), "must have shape"),
        ("config.json", lambda config: config.update(num_hidden_layers=5), "lacks the tensor"),
        ("config.json", lambda config: config.update(num_hidden_layers=3), "layers.3"),
        ("*.index.json", lambda index: index.pop("types"), "cannot be read"),
        ("*.index.json", lambda index: index["weight_map"].update(a="../other"), "files in its own folder"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, file, edit, message):
    (path,) = tmp_path.glob(file)
    fields = json.loads(path.read_text())
    edit(fields)
    path.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=message):
        ferrule.load(tmp_path, device="cpu")


@pytest.mark.usefixtures("saved")
def test_a_shard_that_is_cut_short_is_refused(tmp_path):
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be read"):
        ferrule.load(tmp_path, device="cpu")
