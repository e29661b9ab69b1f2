"""`load` opens the checkpoint of any decoder, and packs its matrices as they are read."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import ferrule
from ferrule.transformers.loading.quantizer import PackingQuantizer
from oracles import assert_same, relative_error
from test_quantize_any_module import EXPERTS, HEADS, SMALL, decoder, logits

DECODERS = {"gpt2": SMALL | HEADS, "olmo": SMALL | HEADS, "mamba": SMALL, **EXPERTS}


def saved(model, folder, edit=None):
    model.save_pretrained(folder)
    tokenizer = Tokenizer(WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    if edit is not None:
        path = folder / "model.safetensors"
        save_file({name: each.clone() for name, each in load_file(path).items()} | edit, path)
    return folder


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", DECODERS)
def test_matrices_are_packed_from_their_stored_values(tmp_path, model_type, stored):
    with torch.no_grad():
        original = decoder(model_type, **DECODERS[model_type]).to(stored)
    model, _ = ferrule.load(saved(original, tmp_path), quantize="q8_0", dtype="bfloat16", device="cpu")
    floats = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    state, expected = model.state_dict(), ferrule.accelerate(original, quantize="q8_0").state_dict()
    assert state.keys() == expected.keys()
    for name, each in state.items():
        assert_same(each, expected[name] if each.dtype == torch.uint8 else floats.get(name, expected[name].bfloat16()))
    assert logits(model).isfinite().all()
    assert model.dtype == torch.bfloat16
    assert not hasattr(model.config, "quantization_config")


def test_the_float_model_is_never_whole(tmp_path, monkeypatch):
    finish, sizes = PackingQuantizer.finish, []

    def measure(quantizer, model):
        sizes.extend(each.untyped_storage().nbytes() for each in model.parameters())
        finish(quantizer, model)

    monkeypatch.setattr(PackingQuantizer, "finish", measure)
    ferrule.load(saved(decoder("mistral", **SMALL, **HEADS, num_key_value_heads=2), tmp_path), quantize="q8_0")
    assert max(sizes) <= 64 * 4


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_buffers_that_old_checkpoints_hold_are_skipped(tmp_path, quantize):
    old = {f"transformer.h.0.attn.{name}": torch.ones(1) for name in ("masked_bias", "bias", "rotary_emb.inv_freq")}
    model, _ = ferrule.load(saved(decoder("gpt2", **SMALL, **HEADS), tmp_path, old), quantize=quantize)
    assert model.lm_head.shared is model.transformer.wte.shared if quantize else model.lm_head.weight.dim() == 2


def test_a_file_whose_tensors_are_not_aligned(tmp_path):
    original = decoder("gpt2", **SMALL, **HEADS)
    path = saved(original, tmp_path) / "model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    models = [ferrule.load(tmp_path, quantize="q8_0", device="cpu")[0]]
    models += [ferrule.accelerate(type(original).from_pretrained(tmp_path), quantize=each) for each in (None, "q8_0")]
    for model in models:
        assert relative_error(logits(model), logits(original)) < 0.05


def test_a_stored_output_layer_that_differs_is_not_tied(tmp_path):
    head = torch.randn(128, 64)
    folder = saved(decoder("gpt2", **SMALL, **HEADS), tmp_path, {"lm_head.weight": head})
    model, _ = ferrule.load(folder, quantize="q8_0", device="cpu")
    assert_same(model.lm_head.weight.unpack(), ferrule.quantize(head, "q8_0"))
    assert model.lm_head.shared is not model.transformer.wte.shared


def test_a_matrix_of_the_wrong_shape(tmp_path):
    wrong = {"transformer.h.0.mlp.c_fc.weight": torch.ones(64, 64)}
    with pytest.raises(ValueError, match=r"c_fc\.weight must have shape \[64, 256\], got \[64, 64\]"):
        ferrule.load(saved(decoder("gpt2", **SMALL, **HEADS), tmp_path, wrong), quantize="q8_0")


@pytest.mark.parametrize("model_type", ["bert", "t5", "whisper", "vit"])
def test_what_is_no_decoder_is_refused(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"must be a causal language model, got '{model_type}'"):
        ferrule.load(tmp_path)
