"""`ferrule chat`, and the options that it shares with `ferrule generate`."""

import io
import json

import pytest
import torch

import ferrule
from ferrule.cli import main
from gguf_families import family_model, save_checkpoint

ASK = "{% if add_generation_prompt %}<s>assistant: {% endif %}"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}" + ASK
# As templates do that drop the thinking from earlier answers.
FORGETFUL = TEMPLATE.replace("m.content", "m.content if m.role != 'assistant' else '-'")


def checkpoint(folder, name="llama", template=TEMPLATE):
    """It answers in letters, so that its text gives its tokens again."""
    model = family_model(name, **{"max_position_embeddings": 128} if name != "mamba2" else {})
    model.generation_config.suppress_tokens = [index for index in range(256) if not 67 <= index < 93]
    return str(save_checkpoint(model, folder, template))


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, typed="", new_tokens=8):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        assert main([*arguments, "--max-new-tokens", str(new_tokens), "--dtype", "float32", "--json"]) == 0
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "lfm2", "mamba2", "jamba"])
@pytest.mark.parametrize("template", [TEMPLATE, FORGETFUL], ids=["faithful", "forgetful"])
def test_a_chat_keeps_its_cache_and_answers_as_without_one(run, device, tmp_path, name, template):
    path, turns = checkpoint(tmp_path, name, template), ["one", "two", "six"]
    reports = run("chat", path, "--system", "x", "--device", device, typed="\n".join(turns))
    model, tokenizer = ferrule.load(path, device=device, dtype="float32")
    messages, least_cached = [{"role": "system", "content": "x"}], 0
    for turn, report in zip(turns, reports, strict=True):
        messages.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
        assert report["token_ids"] == model.generate(**ids, max_new_tokens=8)[0, report["prompt_tokens"] :].tolist()
        # Transformers cannot go on from the states of Jamba with several tokens.
        assert report["cached_tokens"] >= least_cached or name == "jamba"
        least_cached = report["prompt_tokens"] + (7 if template is TEMPLATE else -len("-assistant: "))
        messages.append({"role": "assistant", "content": report["text"]})


def test_the_commands_of_a_chat(run, tmp_path):
    first, again = run("chat", checkpoint(tmp_path), typed="\ufeffhi\r\n\r\n/clear\r\nhi\r\n/exit\r\nmore\r\n")
    assert (again["token_ids"], again["cached_tokens"]) == (first["token_ids"], 0)


def test_an_answer_says_why_it_ended(run, tmp_path):
    command = "generate", checkpoint(tmp_path), "--prompt", "hi"
    (whole,) = run(*command, new_tokens=20)
    assert (whole["finish_reason"], len(whole["text"])) == ("length", 20)
    stop = whole["text"][9:12]
    (stopped,) = run(*command, "--stop", stop, "--stop", whole["text"][:2] + "?", new_tokens=20)
    assert (stopped["finish_reason"], stopped["text"]) == ("stop", whole["text"].partition(stop)[0])
    assert stopped["new_tokens"] == len(stopped["text"]) + 3
    assert run(*command, new_tokens=500)[0]["finish_reason"] == "context"
    settings = json.loads((tmp_path / "generation_config.json").read_text())
    (tmp_path / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": whole["token_ids"][3]}))
    assert run(*command)[0]["finish_reason"] == "end"


def test_the_sampling_options(run, tmp_path):
    def tokens(*options):
        return run("generate", path, "--prompt", "hi", "--seed", "1", *options, new_tokens=24)[0]["token_ids"]

    path = checkpoint(tmp_path)
    greedy, hot = tokens(), ["--temperature", "5"]
    assert tokens(*hot) == tokens(*hot) != greedy
    for narrow in (["--top-k", "1"], ["--top-p", "0.001"], ["--min-p", "1"]):
        assert tokens(*hot, *narrow) == greedy
    assert len(set(tokens("--repetition-penalty", "100"))) > len(set(greedy))


def test_threads(run, tmp_path):
    before = torch.get_num_threads()
    try:
        run("generate", checkpoint(tmp_path), "--prompt", "hi", "--threads", str(before + 1))
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)


def test_an_adapter(run, capsys, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(family_model("llama"), config).save_pretrained(adapter := str(tmp_path / "adapter"))
    path = checkpoint(tmp_path / "base")
    command = "generate", path, "--prompt", "hello", "--raw", "--quantize", "q8_0", "--device", "cpu"
    model, tokenizer = ferrule.load(path, quantize="q8_0", device="cpu")
    inputs = tokenizer("hello", return_tensors="pt")
    expected = peft.PeftModel.from_pretrained(model, adapter).generate(**inputs, max_new_tokens=8)[0, 5:].tolist()
    assert run(*command, "--lora", adapter)[0]["token_ids"] == expected != run(*command)[0]["token_ids"]

    other = save_checkpoint(family_model("llama", num_hidden_layers=2), tmp_path / "other")
    assert main(["generate", str(other), "--prompt", "a", "--lora", adapter]) == 1
    assert "is for another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        (None, ["chat"], "has no chat template"),
        (None, ["generate", "--prompt", "a", "--system", "b"], "--system needs a chat template"),
        (TEMPLATE, ["chat"], "the context holds 128"),
    ],
)
def test_what_is_refused(capsys, monkeypatch, tmp_path, template, arguments, message):
    monkeypatch.setattr("sys.stdin", io.StringIO("a" * 200))
    assert main([*arguments, checkpoint(tmp_path, template=template)]) == 1
    assert message in capsys.readouterr().err
