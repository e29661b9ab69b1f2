"""What a file says is obeyed, kept on saving, or refused. Nothing is lost in silence."""

import json
import os
import shutil
import subprocess
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ferrule
from ferrule import QuantType
from ferrule.transformers.loading.gguf_model import build_original_model
from oracles import assert_same, quantize, relative_error
from tiny_models import MODEL_TYPES, logits, original_model, write_gguf

DIVISORS = torch.tensor([1.0, 1, 1, 2, 8, 8, 8, 8])
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def file_with(tmp_path, original, architecture="llama", settings=(), divisors=None, qtype=QuantType.F32):
    def edit(metadata, tensors):
        metadata.update(settings)
        if divisors is not None:
            tensors["rope_freqs.weight"] = quantize(divisors, QuantType.F32), QuantType.F32

    return write_gguf(tmp_path / "m.gguf", original, architecture, qtype, edit)


def assert_loaded_saved_and_baseline_are(original, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Ferrule ignores")
        model, tokenizer = ferrule.load(path, device="cpu")
    for each in (model, tokenizer):
        each.save_pretrained(path.parent / "saved")
    saved = AutoModelForCausalLM.from_pretrained(path.parent / "saved")
    again, _ = ferrule.load(path.parent / "saved", device="cpu")
    for each in (model, saved, again, build_original_model(ferrule.read_gguf(path), torch.float32)):
        assert relative_error(logits(each), logits(original)) < 1e-5
    return model, saved


@pytest.mark.parametrize("architecture", MODEL_TYPES)
def test_the_baseline_has_the_file_s_weights(tmp_path, architecture):
    original = original_model(architecture)
    file = ferrule.read_gguf(file_with(tmp_path, original, architecture, qtype=QuantType.Q8_0))
    assert relative_error(logits(build_original_model(file, torch.float32)), logits(original)) < 1e-5


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma3", "youtu", "qwen35"])
def test_a_float_file_survives_saving(tmp_path, architecture):
    original = original_model(architecture)
    assert_loaded_saved_and_baseline_are(original, file_with(tmp_path, original, architecture))


def test_biases_on_some_projections_only(tmp_path):
    original = original_model("llama", attention_bias=True)
    original.model.layers[1].self_attn.o_proj.bias.data.zero_()
    path = write_gguf(tmp_path / "m.gguf", original, "llama", edit=lambda _, t: t.pop("blk.1.attn_output.bias"))
    assert_loaded_saved_and_baseline_are(original, path)


@pytest.mark.parametrize(("factor", "linear"), [(1.0, 1.0), (1.5, 1.0), (1.0, 2.0)])
@pytest.mark.parametrize("divisors", [None, DIVISORS], ids=["plain", "divisors"])
def test_frequency_divisors_and_the_attention_factor(tmp_path, factor, linear, divisors):
    original = original_model("llama")
    original.model.rotary_emb.inv_freq /= linear * (1 if divisors is None else divisors)
    original.model.rotary_emb.attention_scaling = factor
    settings = {"llama.rope.scaling.attn_factor": factor, "llama.rope.scaling.factor": linear}
    model, _ = assert_loaded_saved_and_baseline_are(
        original, file_with(tmp_path, original, "llama", settings, divisors)
    )
    with ferrule.trace() as calls:
        model.generate(torch.tensor([[4, 5]]), max_new_tokens=4, min_new_tokens=4)
    assert "replay: " in calls[-1].kernel


def test_llama_3_s_divisors_become_its_own_parameters(tmp_path):
    original = original_model("llama", rope_parameters=LLAMA3 | {"original_max_position_embeddings": 8192})
    divisors = 5e5 ** -(torch.arange(0, 16, 2) / 16) / original.model.rotary_emb.inv_freq
    model, _ = assert_loaded_saved_and_baseline_are(original, file_with(tmp_path, original, divisors=divisors))
    assert model.config.rope_parameters == pytest.approx(original.config.rope_parameters)


@pytest.mark.parametrize(
    ("parameters", "settings"),
    [
        ({"beta_fast": 4.0, "beta_slow": 2.0}, {"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0}),
        ({"attention_factor": 0.75}, {"yarn_attn_factor": 0.75}),
        ({"attention_factor": 1.5}, {"yarn_attn_factor": 0.75, "attn_factor": 2.0}),
        ({"truncate": False}, {"yarn_truncate": False}),
    ],
)
def test_yarn_s_settings(tmp_path, parameters, settings):
    original = original_model("llama", rope_parameters=YARN | parameters)
    path = file_with(
        tmp_path, original, "llama", {f"llama.rope.scaling.{key}": value for key, value in settings.items()}
    )
    assert_loaded_saved_and_baseline_are(original, path)


@pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp's llama-simple is not on PATH")
@pytest.mark.parametrize(
    ("architecture", "overrides"), [("llama", {}), ("gemma3", {}), ("qwen3", {"rope_parameters": YARN})]
)
def test_the_attention_factor_is_llama_cpp_s(tmp_path, architecture, overrides):
    original = original_model(architecture, tie_word_embeddings=False, **overrides)
    original.lm_head.weight.data[:3] = original.lm_head.weight.data[259:] = 0  # Only byte tokens are to come.
    path = file_with(tmp_path, original, architecture, {f"{architecture}.rope.scaling.attn_factor": 2.0})
    model, tokenizer = ferrule.load(path, device="cpu")
    new = model.generate(**tokenizer("ab, a prompt", return_tensors="pt"), max_new_tokens=8)[0, -8:]
    printed = subprocess.run(["llama-simple", "-m", path, "-n", "8", "ab, a prompt"], capture_output=True).stdout
    assert printed == b"<s> ab, a prompt" + bytes((new - 3).tolist()).replace(b"\0", b"") + b"\n"


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_attention_that_is_not_causal(tmp_path, architecture):
    original = original_model(architecture)
    causal = logits(original)
    original.config.is_causal = False
    assert relative_error(logits(original), causal) > 0.1
    path = file_with(tmp_path, original, architecture, {f"{architecture}.attention.causal": False})
    assert_loaded_saved_and_baseline_are(original, path)


def test_a_window_pattern_for_each_layer(tmp_path):
    slides = [False, True, True, False, True, True]
    original = original_model(
        "gemma3", layer_types=["sliding_attention" if each else "full_attention" for each in slides]
    )
    path = file_with(tmp_path, original, "gemma3", {"gemma3.attention.sliding_window_pattern": slides})
    assert_loaded_saved_and_baseline_are(original, path)


def test_recommended_sampling(tmp_path):
    original, values = (
        original_model("llama"),
        {"top_k": 1, "top_p": 0.95, "min_p": 0.05, "temp": 0.6, "penalty_repeat": 1.0},
    )
    path = file_with(tmp_path, original, "llama", {f"general.sampling.{key}": value for key, value in values.items()})
    ids = torch.tensor([[4, 5]])
    for model in assert_loaded_saved_and_baseline_are(original, path):
        config = model.generation_config
        assert (config.top_k, config.top_p, config.min_p, config.temperature) == (1, 0.95, 0.05, 0.6)
        assert not config.do_sample
        assert_same(model.generate(ids, do_sample=True, max_new_tokens=9), original.generate(ids, max_new_tokens=9))


@pytest.mark.parametrize("key", ["llama.logit_scale", "llama.attention.sliding_window", "general.sampling.mirostat"])
def test_a_key_that_is_not_obeyed_is_named(tmp_path, key):
    with pytest.warns(UserWarning, match=f"Ferrule ignores: .'{key}'.$"):
        ferrule.load(file_with(tmp_path, original_model("llama"), "llama", {key: 2}))


@pytest.mark.parametrize(
    ("settings", "divisors", "message"),
    [
        ({"llama.rope.freq_base": 0.0}, None, "rope.freq_base must be above 0"),
        ({}, DIVISORS - 1, "rope_freqs.weight must hold finite values above 0"),
        ({"general.type": "adapter", "adapter.type": "lora"}, None, "it is a LoRA adapter"),
        ({"general.sampling.top_p": 7.0}, None, "top_p must be a finite number of at most 1"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "runic"}, None, "'runic'"),
        ({"general.architecture": "abacus"}, None, "'abacus'"),
    ],
)
def test_refusals_come_before_any_weight_is_packed(tmp_path, settings, divisors, message):
    path = file_with(tmp_path, original_model("llama"), "llama", settings, divisors)
    with pytest.raises(ValueError, match=message):
        ferrule.load(path, progress=lambda *_: pytest.fail("it began to load"))


def saved_checkpoint(tmp_path, original, architecture, **changes):
    original.save_pretrained(tmp_path / "folder")
    ferrule.load(write_gguf(tmp_path / "m.gguf", original, architecture))[1].save_pretrained(tmp_path / "folder")
    config = tmp_path / "folder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return config.parent


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensors_that_from_pretrained_keeps_in_fp32(tmp_path, dtype):
    folder = saved_checkpoint(tmp_path, original_model("deepseek_v3"), "deepseek_v3")
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()
    assert expected["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    for source, options in ((tmp_path / "m.gguf", {}), (folder, {"quantize": "q8_0"})):
        state = ferrule.load(source, dtype=dtype, device="cpu", **options)[0].state_dict()
        for name in ("e_score_correction_bias", "weight"):
            assert_same(state[f"model.layers.1.mlp.gate.{name}"], expected[f"model.layers.1.mlp.gate.{name}"])


@pytest.mark.parametrize("method", ["fp8", "gptq", "awq", "unheard-of"])
def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path, method):
    folder = saved_checkpoint(tmp_path, original_model("llama"), "llama", quantization_config={"quant_method": method})
    with pytest.raises(ValueError, match=f"quantised already, by '{method}'"):
        ferrule.load(folder, quantize="q8_0")


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_left_over_tensors(tmp_path, quantize):
    with pytest.raises(ValueError, match=r"it has the tensor 'model\.layers\.1\."):
        ferrule.load(
            saved_checkpoint(tmp_path, original_model("llama"), "llama", num_hidden_layers=1), quantize=quantize
        )
    weights = saved_checkpoint(tmp_path, original_model("llama"), "llama") / "model.safetensors"
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    save_file({name: each.clone() for name, each in load_file(weights).items()} | scale, weights)
    with pytest.raises(ValueError, match="weight_scale"):
        ferrule.load(weights.parent, quantize=quantize)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-40000, os.SEEK_END)
        file.write(bytes(40000))


@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 4096)], ids=["overwritten", "cut"])
@pytest.mark.parametrize("source", ["m.gguf", "folder/model.safetensors"])
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_file_that_changes(tmp_path, change, source, architecture):
    original, path = original_model(architecture), tmp_path / source
    name = path if path.suffix == ".gguf" else path.parent
    saved_checkpoint(tmp_path, original, architecture)
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match="changed while it was being read"):
        ferrule.load(name, quantize="q8_0", progress=lambda _, done, total: done and change(path))
    saved_checkpoint(tmp_path, original, architecture)
    model, _ = ferrule.load(name, device="cpu")
    change(path)
    assert relative_error(logits(model), logits(original)) < 1e-5


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=["greedy", "sampling", "beams"])
def test_logits_that_are_not_finite_name_their_cause(device, tmp_path, options):
    def spoil(_, tensors):
        tensors["blk.1.ffn_up.weight"][0][5, :2] = 255  # A scale of NaN.

    path = write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama", QuantType.Q8_0, spoil)
    model, _ = ferrule.load(path, device=device)
    with pytest.raises(RuntimeError, match=r"not finite: the tensor model\.layers\.1\.mlp\.up_proj\.weight holds NaN"):
        model.generate(torch.tensor([[4, 5]], device=device), max_new_tokens=3, **options)


def test_an_overflow_of_float16_is_named():
    model = original_model("llama").half()
    model.model.norm.weight.data.fill_(60000)
    with pytest.raises(RuntimeError, match="overflowed; use bfloat16"):
        ferrule.accelerate(model).generate(torch.tensor([[4, 5]]), max_new_tokens=3)


def test_a_request_that_changes_nothing_is_warned_of(tmp_path):
    path = file_with(tmp_path, original_model("llama"), qtype=QuantType.Q8_0)
    with pytest.warns(UserWarning, match="load was asked for Q4_0, but 16 matrices stay Q8_0"):
        model, _ = ferrule.load(path, quantize="q4_0")
    with pytest.warns(UserWarning, match="accelerate was asked for Q5_1, but 16 matrices stay Q8_0"):
        ferrule.accelerate(model, quantize="q5_1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ferrule.accelerate(model, quantize="q8_0")
