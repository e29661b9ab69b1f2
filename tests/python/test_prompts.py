"""How the command line reads texts and prompts, and what it prints of an answer."""

import io
import json

import pytest
import torch

import ferrule
from ferrule.bench.models.text import open_text, read_tokens
from ferrule.cli import main
from ferrule.gguf.tokenizer import build_tokenizer
from tiny_models import gguf_metadata, original_model, write_gguf


def model_file(tmp_path, **metadata):
    return str(write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama", edit=lambda m, _: m.update(metadata)))


@pytest.mark.parametrize("count", [2, 2048, 2731, 2732, 8193, 10**6])
@pytest.mark.parametrize("line", ["ab ", "naïve 日本語</s>\n"])
def test_the_first_tokens_are_those_of_the_whole_text(count, line):
    tokenizer = build_tokenizer(gguf_metadata(original_model("llama").config, "llama"))
    source = io.StringIO(line * (60000 // len(line)))
    assert read_tokens(source, tokenizer, count)[1] == tokenizer.encode(source.getvalue())[:count]
    assert source.tell() <= max(16384, 12 * count)


@pytest.mark.parametrize("saved", [b"a\nb\n", b"a\r\nb\r\n", b"\xef\xbb\xbfa\rb\r"])
def test_line_ends_and_byte_order_marks(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    with open_text(str(tmp_path / "text")) as file:
        assert file.read() == "a\nb\n"


def test_a_prompt_far_beyond_the_context_is_not_read(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", source := io.StringIO("ab " * 3_000_000))
    assert main(["generate", model_file(tmp_path), "--prompt", "-"]) == 1
    assert "the prompt must have 1 to 255 tokens" in capsys.readouterr().err
    assert source.tell() <= 16384


def test_a_runaway_template_is_one_line(capsys, tmp_path):
    path = model_file(tmp_path, **{"tokenizer.chat_template": "{{ 'a' * 60000000 }}"})
    assert main(["generate", path, "--prompt", "ab", "--json"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "the chat template makes more text than its limit" in line


@pytest.fixture
def answer(capsys, monkeypatch, tmp_path):
    """Runs `ferrule generate` on a model that `change` has changed."""
    path, load = model_file(tmp_path), ferrule.load

    def run(change, *options):
        model, tokenizer = load(path, device="cpu")
        change(model)
        monkeypatch.setattr(ferrule, "load", lambda *_, **__: (model, tokenizer))
        status = main(["generate", path, "--prompt", "ab", "--max-new-tokens", "12", "--json", *options])
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    return run


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_sampling_obeys_the_generation_config(answer, setting):
    def ids(settings, *options):
        return answer(lambda model: vars(model.generation_config).update(settings), *options)[1]["token_ids"]

    sampling = ["--temperature", "5", "--seed", "0"]
    assert ids(setting, *sampling) == ids({}) != ids({}, *sampling)


def test_an_ordinary_token_that_ends_the_answer_is_not_printed(answer):
    settings = {"eos_token_id": 263, "sequence_bias": [[[263], 1000.0]]}
    _, result, _ = answer(lambda model: vars(model.generation_config).update(settings))
    assert (result["token_ids"], result["text"]) == ([263], "")


def test_a_failure_in_generate_is_one_line(answer):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("no\nroom")

    status, _, err = answer(lambda model: setattr(model, "generate", fail))
    assert (status, err) == (1, "ferrule generate: error: no room\n")
