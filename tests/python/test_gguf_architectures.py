"""Each architecture is read as llama.cpp's converter writes it, and written as llama.cpp reads it."""

import pytest
import torch

import ferrule
from ferrule.gguf.architectures import ARCHITECTURES
from ferrule.transformers.loading.gguf_model import build_original_model
from gguf_families import FAMILIES, IDS, family_model, llama_cpp_logits, logits_of, quantized_file
from llama_cpp_vocabulary import find_library, is_recent
from oracles import relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*has no tokenizer", "ignore:Ferrule runs", "error:.*has settings that Ferrule ignores"
)
# Older releases of llama.cpp read these otherwise than today's converter writes them.
CHANGED = {"mamba2", "mamba2 groups", "nemotron_h", "nemotron_h experts", "qwen3_5_text"}
# The converter fails on norms of single heads, loses which layers rotate, and knows the last only with its towers.
NOT_CONVERTED = {"stablelm parallel", "granite_swa unrotated", "gemma4_unified_text"}


def test_every_architecture_has_a_case():
    tested = {name.split()[0] for name in FAMILIES}
    assert {each.model_types[0] for each in ARCHITECTURES} <= tested
    assert len({each.name for each in ARCHITECTURES}) >= 50


def assert_is_the_model(path, original, name):
    expected = logits_of(original)
    model, _ = ferrule.load(path, device="cpu")
    assert relative_error(logits_of(model), expected) < 1e-3
    is_old = not is_recent(find_library())
    if not (is_old and name in CHANGED) and (theirs := llama_cpp_logits(path)) is not None:
        # llama.cpp keeps its cache, and takes its GELU, in fp16. Its portable build sums in fp16 too.
        assert relative_error(theirs, expected[-1]) < (3e-2 if is_old else 1e-2)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in NOT_CONVERTED])
def test_a_converted_file_is_read(converter, tmp_path, name):
    original = family_model(name)
    assert_is_the_model(converter.convert(original, tmp_path), original, name)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_written_file_runs_in_llama_cpp(tmp_path, name):
    original = family_model(name)
    assert_is_the_model(quantized_file(original, tmp_path, "f32"), original, name)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "cohere normed"])
def test_a_quantised_file_generates_and_is_saved(device, tmp_path, name):
    path = quantized_file(family_model(name), tmp_path, "q8_0")
    model, _ = ferrule.load(path, device=device, dtype="float32")
    assert isinstance(model.get_input_embeddings().weight, ferrule.PackedWeight)
    options = {"min_new_tokens": 9, "max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([IDS], device=device), **options)
    with torch.no_grad():
        original = build_original_model(ferrule.read_gguf(path), torch.float32)
        expected = original(output.sequences[:, :-1].cpu(), use_cache=False).logits[0, -9:]
    with ferrule.use_backend("reference" if device == "cpu" else "native"):
        assert relative_error(logits_of(model), logits_of(original)) < 1e-3
    # The fast kernels round the activations, which may send a token to another expert.
    assert sorted(map(relative_error, torch.cat(output.logits).cpu(), expected))[4] < 0.3

    model.save_pretrained(tmp_path / "saved")
    again, _ = ferrule.load(tmp_path / "saved", device=device, dtype="float32")
    assert torch.equal(logits_of(again), logits_of(model))


def test_groups_are_refused_where_transformers_would_join_them(monkeypatch, tmp_path):
    model = family_model("mamba2", n_groups=2)
    path, kind = quantized_file(model, tmp_path, "f32"), type(model.backbone.layers[0].mixer.norm)
    build = kind.__init__

    def without_groups(norm, *arguments, **named):
        build(norm, *arguments, **named)
        vars(norm).pop("group_size", None)

    monkeypatch.setattr(kind, "__init__", without_groups)
    with pytest.raises(ValueError, match="need a newer Transformers"):
        ferrule.load(path)
