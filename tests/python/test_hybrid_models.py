"""Qwen3.5's and Qwen3-Next's layers, beside the original models and llama.cpp."""

import copy
import shutil
import subprocess
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache, LogitsProcessorList

import ferrule
from ferrule import QuantType
from oracles import assert_same, quantize, relative_error
from tiny_models import HYBRID, cache_name, logits, original_model, write_gguf

each_family = pytest.mark.parametrize("architecture", HYBRID)
WITH_LOGITS = {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
LAYERS_OF_0_8B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def assert_generates_alike(model, original, *arguments, **options):
    """Returns the model's calls."""
    expected = original.generate(*arguments, **WITH_LOGITS, **options)
    with ferrule.trace() as calls:
        got = model.generate(*arguments, **WITH_LOGITS, **options)
    assert relative_error(torch.cat(got.logits), torch.cat(expected.logits)) < 2e-5
    return calls


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_the_shapes_of_0_8b_over_prefill_and_32_steps(device, dtype, error):
    original = original_model("qwen35", **LAYERS_OF_0_8B).to(device)
    model = ferrule.accelerate(copy.deepcopy(original).to(dtype))
    ids = torch.randint(3, 200, (1, 150), device=device)
    with torch.no_grad():
        got = model.generate(ids, max_new_tokens=33, **WITH_LOGITS)
        expected = original(got.sequences[:, :-1]).logits[0]
        assert relative_error(model(ids).logits[0], expected[:150]) < error
    assert relative_error(torch.cat(got.logits), expected[149:]) < error


@each_family
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_step_has_three_calls_between_the_projections(device, architecture, quantize):
    model = ferrule.accelerate(original_model(architecture).to(device), quantize=quantize)
    with ferrule.trace() as calls:
        model.generate(torch.tensor([[5, 6], [7, 8]], device=device), max_new_tokens=2, eos_token_id=None)
    step = [call.op for call in calls if "replay" in call.kernel]
    first, product = step.index("causal_conv1d"), "quantized_matmul" if quantize else "linear"
    assert step[first : first + 3] == ["causal_conv1d", "gated_delta_rule", "gated_rms_norm"]
    assert step[first - 1].endswith(product)
    assert step[first + 3].startswith(product)


@each_family
@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("original_parts", [(), (0, 2), (1, 3)], ids=str)
def test_a_padded_prompt_in_chunks_shares_its_cache_with_the_original_model(
    device, architecture, sequences, original_parts
):
    original = original_model(architecture).to(device)
    model = ferrule.accelerate(copy.deepcopy(original))
    ids = torch.randint(3, 200, (sequences, 100), device=device)
    mask = torch.ones_like(ids)
    mask[0, :12] = 0
    with torch.no_grad():
        expected, parts = original(ids, attention_mask=mask), []
        cache = {cache_name(expected): DynamicCache(config=original.config)}
        for index, (begin, end) in enumerate([(0, 2), (2, 80), (80, 81), (81, 83), (83, 100)]):
            each = original if index in original_parts else model
            parts.append(each(ids[:, begin:end], attention_mask=mask[:, :end], **cache).logits)
        unpadded = model(ids[:1, 12:], use_cache=False).logits[0]
    assert relative_error(torch.cat(parts, 1)[mask.bool()], expected.logits[mask.bool()]) < 2e-5
    assert relative_error(unpadded, expected.logits[0, 12:]) < 2e-5


@pytest.mark.skipif(not hasattr(DynamicCache, "is_recording_past"), reason="this Transformers cannot roll a state back")
def test_assisted_decoding_rolls_back_with_the_original_layer():
    original, ids = original_model("qwen35"), torch.tensor([[5, 6, 7, 5, 6, 7, 5]])
    assert_generates_alike(
        ferrule.accelerate(copy.deepcopy(original)), original, ids, max_new_tokens=9, prompt_lookup_num_tokens=3
    )


@pytest.mark.parametrize("name", ["conv1d", "norm", "in_proj_z", "out_proj"])
def test_a_watched_part_sees_what_it_sees_in_the_original_model(name):
    def seen_by_hook(model):
        seen = []
        part = model.model.layers[0].linear_attn.get_submodule(name)
        part.register_forward_hook(lambda _, __, result: seen.append(result))
        return [logits(model), *seen]

    original = original_model("qwen35")
    for got, expected in zip(
        seen_by_hook(ferrule.accelerate(copy.deepcopy(original))), seen_by_hook(original), strict=True
    ):
        assert got.shape == expected.shape
        assert relative_error(got, expected) < 2e-5


@pytest.mark.parametrize("part", ["conv_states", "recurrent_states"])
def test_a_state_that_is_replaced_between_steps(part):
    def run(model):
        cache = DynamicCache(config=model.config)

        def meddle(ids, scores):
            if ids.shape[1] == 5:
                getattr(cache.layers[0], part)[0] = getattr(cache.layers[0], part)[0] * 3
            return scores

        options = {cache_name(model(ids)): cache, "logits_processor": LogitsProcessorList([meddle])}
        return torch.cat(model.generate(ids, max_new_tokens=6, **WITH_LOGITS, **options).logits)

    original, ids = original_model("qwen35"), torch.tensor([[5, 6, 7]])
    assert relative_error(run(ferrule.accelerate(copy.deepcopy(original))), run(original)) < 2e-5


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize("has_image", [False, True])
def test_the_text_tower_of_a_multimodal_model(architecture, has_image):
    text = original_model(architecture)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=vision | {"patch_size": 2},
        image_token_id=250,
        vision_start_token_id=251,
        vision_end_token_id=252,
    )
    original = AutoModelForImageTextToText.from_config(config).eval()
    original.get_decoder().load_state_dict(text.model.state_dict())
    ids, image = torch.tensor([[5, 251, *[250 if has_image else 9] * 6, 252, 6]]), {}
    if has_image:
        image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    model = ferrule.accelerate(copy.deepcopy(original))
    calls = assert_generates_alike(
        model, original, ids, mm_token_type_ids=(ids == 250).int(), max_new_tokens=6, **image
    )
    assert sum(call.op == "gated_delta_rule" and "replay" in call.kernel for call in calls) == 5


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp's llama-debug is not on PATH")
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize(("qtype", "error"), [(QuantType.F32, 3e-3), (QuantType.Q8_0, 0.03)])
@pytest.mark.filterwarnings("ignore:Ferrule runs")
def test_a_file_gives_llama_cpp_s_logits(tmp_path, architecture, qtype, error):
    path = write_gguf(tmp_path / "m.gguf", original_model(architecture), architecture, qtype)
    model, tokenizer = ferrule.load(path, device="cpu")
    prompt = "ab, a prompt of more tokens than fit in one chunk of either program's delta rule"
    command = ["llama-debug", "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", tmp_path]
    subprocess.run(command, capture_output=True, check=True)
    expected = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-m.bin", np.float32))
    # The formulas round no activation, which heads this small would magnify.
    with nullcontext() if qtype == QuantType.F32 else ferrule.use_backend("native"):
        assert relative_error(model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1], expected) < error


def test_blocks_that_span_value_heads_keep_their_type_and_replay(device, tmp_path):
    original = original_model("qwen35")
    path = write_gguf(tmp_path / "m.gguf", original, "qwen35", exceptions=[("ssm_out", QuantType.Q4_0)])
    model, _ = ferrule.load(path, device=device, dtype="float32")
    out_proj, ids = model.model.layers[0].linear_attn.out_proj, torch.tensor([[5, 6]], device=device)
    assert out_proj.weight.qtype == QuantType.Q4_0
    with ferrule.trace() as calls:
        replayed = model.generate(ids, max_new_tokens=3, **WITH_LOGITS)
    step = [call.op for call in calls if "replay" in call.kernel]
    assert step[step.index("gated_rms_norm") + 1] == "quantized_matmul+multiply_add"
    assert relative_error(logits(model), logits(original.to(device))) < 0.02
    out_proj.register_forward_hook(lambda *_: None)
    assert (
        relative_error(
            torch.cat(model.generate(ids, max_new_tokens=3, **WITH_LOGITS).logits), torch.cat(replayed.logits)
        )
        < 1e-4
    )
    with pytest.raises(RuntimeError, match=r"out_proj\.tiling"):
        ferrule.accelerate(original, quantize="q4_0").load_state_dict(model.state_dict())


def test_a_file_s_norm_weight_has_its_1_already(tmp_path):
    added = {"output_norm.weight": (quantize(torch.full([64], 1.25), QuantType.F32), QuantType.F32)}
    path = write_gguf(tmp_path / "m.gguf", original_model("qwen35"), "qwen35", edit=lambda _, each: each.update(added))
    normed = ferrule.load(path, device="cpu")[0].model.norm(torch.full([64], 2.0))
    torch.testing.assert_close(normed, torch.full([64], 1.25))


def test_a_file_with_listed_layers_and_a_draft_block(tmp_path):
    original = original_model("qwen35moe")

    def edit(metadata, tensors):
        metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
        metadata |= {
            "qwen35moe.full_attention_interval": 4,
            "qwen35moe.attention.recurrent_layers": [True, False, False],
        }
        tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]

    plain, _ = ferrule.load(write_gguf(tmp_path / "a.gguf", original, "qwen35moe", QuantType.Q8_0), device="cpu")
    other, _ = ferrule.load(write_gguf(tmp_path / "b.gguf", original, "qwen35moe", QuantType.Q8_0, edit), device="cpu")
    assert_same(logits(other), logits(plain))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ssm.group_count": 4}, "group_count must be a divisor of the 6"),
        ({"ssm.inner_size": 100}, "inner_size must be a multiple"),
        ({"ssm.conv_kernel": 3}, "ssm_conv1d.weight must have shape"),
        ({"rope.dimension_count": 7}, "dimension_count must be even"),
        ({"rope.dimension_count": 64}, "dimension_count must be even"),
        ({"attention.recurrent_layers": [True]}, "recurrent_layers must be a bool for each"),
        ({"full_attention_interval": 1}, "blk.0.attn_qkv.weight must have shape"),
        ({}, "ssm_a must hold no value above 0, got 2"),
    ],
)
def test_bad_files(tmp_path, change, message):
    def edit(metadata, tensors):
        metadata |= {f"qwen35.{key}": value for key, value in change.items()}
        if not change:
            tensors["blk.0.ssm_a"] = quantize(torch.full([6], 2.0), QuantType.F32), QuantType.F32

    with pytest.raises(ValueError, match=message):
        ferrule.load(write_gguf(tmp_path / "m.gguf", original_model("qwen35"), "qwen35", edit=edit))
