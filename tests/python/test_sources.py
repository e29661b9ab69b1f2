"""What the name given to `load` means."""

import shutil

import pytest
import torch
from huggingface_hub.errors import OfflineModeIsEnabled

import ferrule
from ferrule.transformers.loading import checkpoint, sources
from ferrule.transformers.loading import hub as hub_module
from gguf_families import byte_tokenizer
from oracles import relative_error
from tiny_models import logits, original_model, write_gguf

COMMIT = "a" * 40


@pytest.fixture
def requests():
    return []


@pytest.fixture
def hub(tmp_path, monkeypatch, requests):
    """A folder that is served as the repository maker/model-GGUF. Its files go to a cache like the Hub's."""
    served, snapshot = tmp_path / "hub", tmp_path / "cache/models--maker--model-GGUF/snapshots" / COMMIT
    for folder in (served, snapshot):
        folder.mkdir(parents=True)

    def download(_, name, **options):
        requests.append(options)
        return str(shutil.copy(served / name, snapshot / name))

    monkeypatch.setattr(hub_module, "list_repo_files", lambda _, **__: [path.name for path in served.iterdir()])
    monkeypatch.setattr(hub_module, "hf_hub_download", download)
    return served


def test_the_hub_gets_its_arguments_and_all_shards_come_from_one_commit(hub, requests, tmp_path, monkeypatch):
    write_gguf(hub / "m.gguf", original_model("llama"), "llama", split_max_tensors=11)
    options = {"token": "secret", "cache_dir": tmp_path / "cache", "local_files_only": False}
    model, _ = ferrule.load("maker/model-GGUF", revision="branch", device="cpu", **options)
    assert requests == [options | {"revision": "branch"}, options | {"revision": COMMIT}]

    monkeypatch.undo()
    cached, _ = ferrule.load("maker/model-GGUF", revision=COMMIT, device="cpu", **options | {"local_files_only": True})
    assert torch.equal(logits(cached), logits(model))


def test_another_tokenizer_is_taken(tmp_path):
    unknown = {"tokenizer.ggml.model": "unheard-of"}
    path = write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama", edit=lambda m, _: m.update(unknown))
    with pytest.raises(ValueError, match="unheard-of"):
        ferrule.load(path)
    (own := byte_tokenizer()).save_pretrained(tmp_path / "tokenizer")
    for given in (own, tmp_path / "tokenizer"):
        assert ferrule.load(path, tokenizer=given)[1].encode("a b") == own.encode("a b")


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 11}], ids=["whole", "split"])
def test_the_only_model_is_taken_and_several_are_listed(hub, on_hub, options):
    name, original = "maker/model-GGUF" if on_hub else hub, original_model("llama")
    write_gguf(hub / "m-F32.gguf", original, "llama", **options)
    for other in ("config.json", "README.md", "mmproj-F16.gguf"):
        (hub / other).write_text("{}")
    assert relative_error(logits(ferrule.load(name, device="cpu")[0]), logits(original)) < 1e-5
    (hub / "m-Q8_0.gguf").touch()
    with pytest.raises(ValueError, match=r"set gguf_file to one of m-F32(-00001-of-00002)?\.gguf, m-Q8_0\.gguf$"):
        ferrule.load(name)


def test_a_checkpoint_comes_before_a_gguf_file_beside_it(tmp_path):
    original_model("llama").save_pretrained(tmp_path)
    (tmp_path / "m.gguf").touch()
    assert sources.find_gguf(str(tmp_path), None) is None


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama")
    assert ferrule.read_gguf("~/m.gguf").paths == [str(path)]
    for name in ("~/m.gguf", "~"):
        assert ferrule.load(name)[0].config.model_type == "llama"


@pytest.mark.parametrize("name", ["m.ggfu", "m.guf", "n.gguf", "models/m.ggfu", "./m", "a/b/c"])
def test_a_typing_error_is_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "_on_hub", lambda *_: pytest.fail("it asked the Hub"))
    (tmp_path / "m.gguf").touch()
    with pytest.raises(FileNotFoundError, match=f"no such file or folder: {name}") as caught:
        ferrule.load(name)
    assert str(caught.value).endswith("did you mean m.gguf?") == ("/" not in name)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("name", ["my-folder", "Qwen/Qwen2.5-0.5B"])
def test_a_name_that_may_be_either(monkeypatch, name):
    def offline(*_, **__):
        raise OfflineModeIsEnabled("offline")

    monkeypatch.setattr(checkpoint, "cached_file", offline)
    with pytest.raises(FileNotFoundError, match=f"no such file or folder: {name}.* from the Hub: offline"):
        ferrule.load(name)


def test_gguf_file_beside_a_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a file"):
        ferrule.load(write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama"), gguf_file="other.gguf")
