"""Each architecture is read as llama.cpp's converter writes it, and written as llama.cpp reads it."""

import pytest

import ferrule
from ferrule.cli import main
from ferrule.gguf.architectures import ARCHITECTURES
from gguf_families import FAMILIES, Converter, byte_tokenizer, family_model, llama_cpp_logits, logits_of
from oracles import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer", "error:.*has settings that Ferrule ignores")
# llama.cpp keeps its cache, and takes its GELU, in fp16.
LLAMA_CPP_ERROR = 1e-2


@pytest.fixture(scope="session")
def converter():
    converter = Converter()
    with converter.process:
        yield converter


def test_every_architecture_has_a_case():
    tested = {name.split()[0] for name in FAMILIES}
    assert {each.model_types[0] for each in ARCHITECTURES} <= tested
    assert len({each.name for each in ARCHITECTURES}) >= 50


def assert_is_the_model(path, original):
    expected = logits_of(original)
    model, _ = ferrule.load(path, device="cpu")
    assert relative_error(logits_of(model), expected) < 1e-3
    if (theirs := llama_cpp_logits(path)) is not None:
        assert relative_error(theirs, expected[-1]) < LLAMA_CPP_ERROR


# The converter fails on StableLM's norms of single heads.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "stablelm parallel"])
def test_a_converted_file_is_read(converter, tmp_path, name):
    original = family_model(name)
    assert_is_the_model(converter.convert(original, tmp_path), original)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_written_file_runs_in_llama_cpp(tmp_path, name):
    original = family_model(name)
    original.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert main(["quantize", str(tmp_path), str(tmp_path / "m.gguf"), "--type", "f32", "--device", "cpu"]) == 0
    assert_is_the_model(tmp_path / "m.gguf", original)
