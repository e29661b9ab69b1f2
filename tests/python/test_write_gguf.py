"""`ferrule quantize`."""

import json
import subprocess
import sys

import pytest
import torch

import ferrule
from ferrule.cli import main
from ferrule.transformers.export import tensors
from gguf_families import family_model, llama_cpp_logits, logits_of, quantized_file, save_checkpoint
from llama_cpp_vocabulary import LlamaCppVocabulary, find_library
from oracles import relative_error

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def refusal(capsys, *arguments):
    assert main(["quantize", *map(str, arguments)]) == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "usual", "down"),
    [
        ("q3_k_m", "Q3_K", "Q4_K"),
        ("q4_k_m", "Q4_K", "Q6_K"),
        ("q5_k_m", "Q5_K", "Q6_K"),
        ("iq4_xs", "IQ4_XS", "IQ4_XS"),
    ],
)
def test_a_mix_is_the_same_in_a_file_in_load_and_in_llama_cpp(tmp_path, kind, usual, down):
    path = quantized_file(family_model("llama", **WIDE), tmp_path, kind)
    types = {name: each.qtype.name for name, each in ferrule.read_gguf(path).tensors.items()}
    names = "blk.1.ffn_up", "blk.3.ffn_down", "output", "output_norm"
    assert [types[f"{name}.weight"] for name in names] == [usual, down, "Q6_K", "F32"]
    expected = logits_of(ferrule.load(path, device="cpu")[0])
    assert (
        relative_error(logits_of(ferrule.load(tmp_path / "checkpoint", quantize=kind, device="cpu")[0]), expected)
        < 0.03
    )
    assert relative_error(llama_cpp_logits(path), expected[-1]) < 0.06


def test_the_tokenizer_and_its_template_are_written(tmp_path):
    path = quantized_file(family_model("llama"), tmp_path, "q8_0", template=TEMPLATE)
    own, read = (ferrule.load(name, device="cpu")[1] for name in (tmp_path / "checkpoint", path))
    text, chat = "Gr\xfc\xdfe, 123 </s> \u4e16\n", [{"role": "user", "content": "hi"}]
    assert read.encode(text) == own.encode(text)
    assert read.apply_chat_template(chat)["input_ids"] == own.apply_chat_template(chat)["input_ids"]
    theirs = LlamaCppVocabulary(find_library(), path)
    assert theirs.encode(text) == own.encode(text)
    theirs.close()


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_calibration_lowers_the_error(tmp_path, name):
    original = family_model(name, **WIDE)
    for layer in original.model.layers:  # As in trained models, a few inputs are far larger than the others.
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight.data.mul_(0.2)[::16] *= 20
    letters = torch.randint(32, 127, (1500,)).tolist()
    (tmp_path / "text").write_text("".join(map(chr, letters)), encoding="utf-8-sig")
    errors = []
    for options in ([], ["--calibrate", str(tmp_path / "text")]):
        model, _ = ferrule.load(quantized_file(original, tmp_path, "q4_k", *options), device="cpu")
        errors.append(sorted(map(relative_error, logits_of(model), logits_of(original)))[10])
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize(("text", "message"), [(b"short", "at least 256 tokens"), ("ab".encode("utf-16"), "UTF-8")])
def test_a_bad_text_is_refused(capsys, tmp_path, text, message):
    (tmp_path / "text").write_bytes(text)
    checkpoint = save_checkpoint(family_model("llama"), tmp_path)
    assert message in refusal(capsys, checkpoint, tmp_path / "m.gguf", "--calibrate", tmp_path / "text")


@pytest.mark.parametrize("error", [OSError("the disk is full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(monkeypatch, tmp_path, error):
    path = quantized_file(family_model("llama"), tmp_path, "q8_0")
    before, encode, calls = path.read_bytes(), tensors.encode, []

    def failing(*arguments, **named):
        calls.append(None)
        if len(calls) > 9:
            raise error
        return encode(*arguments, **named)

    monkeypatch.setattr(tensors, "encode", failing)
    monkeypatch.delenv("FERRULE_DEBUG", raising=False)
    assert main(["quantize", str(tmp_path / "checkpoint"), str(path), "--type", "q4_0"]) != 0
    assert path.read_bytes() == before
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint", path.name]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "cannot hold its hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "rope_parameters"),
    ],
)
def test_a_setting_that_the_file_would_lose_is_refused(capsys, tmp_path, changes, message):
    assert message in refusal(capsys, save_checkpoint(family_model("llama", **changes), tmp_path), tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_a_checkpoint_whose_tensors_are_not_aligned(tmp_path):
    expected, path = quantized_file(family_model("gpt2"), tmp_path, "q4_0"), tmp_path / "checkpoint/model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert main(["quantize", str(path.parent), str(tmp_path / "m.gguf"), "--type", "q4_0", "--device", "cpu"]) == 0
    assert (tmp_path / "m.gguf").read_bytes() == expected.read_bytes()


def test_what_else_is_refused(capsys, tmp_path):
    model = family_model("llama")
    path, checkpoint, out = quantized_file(model, tmp_path, "q8_0"), tmp_path / "checkpoint", tmp_path / "m.gguf"
    assert "is a GGUF file already" in refusal(capsys, path, out)
    assert "--type must be one of" in refusal(capsys, checkpoint, out, "--type", "q9")
    assert "only a .gguf file is replaced" in refusal(capsys, checkpoint, checkpoint / "model.safetensors")
    assert "there is no folder" in refusal(capsys, checkpoint, tmp_path / "absent/m.gguf")
    model.lm_head.weight.data[3, 3] = torch.nan
    assert "lm_head.weight holds values that are not finite" in refusal(capsys, save_checkpoint(model, checkpoint), out)
    state = {key: each for key, each in model.state_dict().items() if "lm_head" not in key}
    model.save_pretrained(checkpoint, state_dict=state)
    assert "lm_head.weight" in refusal(capsys, checkpoint, out)
    assert not out.exists()


MEASURE = """
import sys
from ferrule.cli import main
for name in sys.argv[1:]:
    main(["quantize", name, name + ".gguf", "--type", "q8_0", "--device", "cpu", "--json"])
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def test_memory_does_not_grow_with_the_model(monkeypatch, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048}
    names = [save_checkpoint(family_model("llama", num_hidden_layers=n, **sizes), tmp_path / str(n)) for n in (2, 12)]
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # Freed tensors then leave the process at once.
    process = subprocess.run([sys.executable, "-c", MEASURE, *names], capture_output=True, text=True, check=True)
    _, small, report, large = map(json.loads, process.stdout.splitlines())
    assert report["types"]["Q8_0"] == 12 * 7 + 2
    assert 1024 * (large - small) < (names[1] / "model.safetensors").stat().st_size / 5
