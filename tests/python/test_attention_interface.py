"""Ferrule's attention and masks inside Transformers, and the recognition of attention modules."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.models.llama import modeling_llama

import ferrule
from any_model import tiny_model
from ferrule.transformers import private
from ferrule.transformers.attention import attend, blocks
from ferrule.transformers.attention.masks import create_eager_mask, create_sdpa_mask
from ferrule.transformers.modules.attention import FusedAttention
from oracles import assert_same, relative_error
from tiny_models import logits, original_model

IDS = torch.tensor([[0, 0, 9, 8, 7], [5, 6, 7, 8, 11]])


def generated_logits(model):
    options = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with ferrule.trace() as calls:
        output = model.generate(IDS, attention_mask=(IDS > 0).long(), **options)
    return torch.stack(output.logits), any("replay" in call.kernel for call in calls)


@pytest.mark.parametrize("name", ["Mistral", "Phi3", "Qwen3", "Olmo2", "Gemma3", "SmolLM3", "Qwen3Next"])
def test_the_variants_of_attention_are_recognised(name):
    model = ferrule.accelerate(tiny_model(f"{name}ForCausalLM"))
    found = [module for path, module in model.named_modules() if path.endswith("self_attn")]
    assert found
    assert all(isinstance(module, FusedAttention) and module.form for module in found)


def test_a_clamp_that_the_probe_never_reaches_is_kept():
    original = tiny_model("OlmoForCausalLM")
    for layer in original.model.layers:
        layer.self_attn.v_proj.weight.data *= 1000
    model = ferrule.accelerate(copy.deepcopy(original))
    assert model.model.layers[0].self_attn.form
    for each in (model, original):
        each.config.clip_qkv = 500.0
    assert relative_error(logits(model), logits(original)) < 1e-4
    assert model.model.layers[0].self_attn.form is None


def swapped_rotation(q, k, cos, sin, *rest, rotate=modeling_llama.apply_rotary_pos_emb):
    return rotate(q, k, sin, cos)


def halved_logits(self, *arguments, forward=modeling_llama.LlamaForCausalLM.forward, **named):
    output = forward(self, *arguments, **named)
    output.logits = output.logits / 2
    return output


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (modeling_llama, "apply_rotary_pos_emb", swapped_rotation),
        (modeling_llama.LlamaForCausalLM, "forward", halved_logits),
    ],
)
def test_a_patch_is_honoured_for_as_long_as_it_lasts(is_before, owner, name, patch):
    original = original_model("llama")
    model, plain = copy.deepcopy(original), generated_logits(original)[0]
    if not is_before:
        assert generated_logits(ferrule.accelerate(model))[1]
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(owner, name, patch)
        expected = generated_logits(original)[0]
        assert relative_error(expected, plain) > 0.1
        assert relative_error(generated_logits(ferrule.accelerate(model))[0], expected) < 1e-5
    got, is_replayed = generated_logits(model)
    assert relative_error(got, plain) < 1e-5
    assert is_replayed


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GptOssForCausalLM", "DeepseekV3ForCausalLM"])
def test_eager_attention_still_gives_its_probabilities(name):
    original = tiny_model(name, attn_implementation="eager")
    model = ferrule.accelerate(copy.deepcopy(original))
    got, expected = (torch.stack(each(IDS, output_attentions=True).attentions) for each in (model, original))
    assert relative_error(got, expected) < 1e-4
    got, is_replayed = generated_logits(model)
    assert is_replayed
    assert relative_error(got, generated_logits(original)[0]) < 1e-4


@pytest.mark.parametrize("create", [create_sdpa_mask, create_eager_mask])
def test_a_mask_becomes_its_matrix_when_it_is_computed_with(create):
    padding = torch.tensor([[False, True, True, True]])
    sizes = {"batch_size": 1, "q_length": 2, "kv_length": 4, "q_offset": 2, "dtype": torch.float32, "device": "cpu"}
    mask = create(**sizes, attention_mask=padding, allow_is_causal_skip=True)
    assert (mask.shape, mask.dim(), "matrix" in vars(mask.causal)) == ((1, 1, 2, 4), 4, False)
    assert_same(mask.causal.part(torch.arange(2), torch.arange(4)), mask[:, 0])
    assert (mask == (create is create_sdpa_mask)).tolist() == [
        [[[False, True, True, False], [False, True, True, True]]]
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(("tokens", "padding", "chunk"), [(1024, 0, None), (1100, 300, None), (2300, 30, 1100)])
def test_a_long_prompt_goes_in_blocks(device, monkeypatch, mode, implementation, tokens, padding, chunk):
    monkeypatch.setattr(attend, "vendor_wins_prefill", lambda x: True)
    spans, in_blocks = set(), blocks._in_window_blocks
    monkeypatch.setattr(blocks, "_in_window_blocks", lambda *given: spans.add(given[-1]) or in_blocks(*given))
    ids = torch.randint(3, 200, (2, tokens), device=device)
    ids[0, :padding] = 0
    kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = original_model("gemma3", sliding_window=20, max_position_embeddings=3000, **kinds).to(device)
    model.set_attn_implementation(implementation)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "prefill_chunk_size": chunk}
    with mode():
        expected = model.generate(ids, attention_mask=ids > 0, **options)
        got = ferrule.accelerate(model).generate(ids, attention_mask=ids > 0, **options)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 2e-5
    assert spans == {320}


PEAK = """
import re, torch, ferrule
from tiny_models import original_model
def peak(model, tokens):
    ids = torch.randint(3, 200, (2, tokens))
    ids[0, :5] = 0
    open("/proc/self/clear_refs", "w").write("5")
    read = lambda name: int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
    before = read("VmRSS")
    model.generate(ids, attention_mask=ids > 0, max_new_tokens=2)
    return 1024 * (read("VmHWM") - before)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
model = ferrule.accelerate(original_model("gemma3", max_position_embeddings=2**15, **sizes, **kinds))
peak(model, 100)
print(peak(model, 12000))
"""


def test_memory_is_linear_in_a_prompt_s_length():
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK], cwd=Path(__file__).parent))
    assert peak < 0.25 * 2 * 12000**2  # A quarter of one square mask.


def test_a_model_that_asks_for_flash_attention_is_replayed():
    model = original_model("gemma2", attn_implementation="eager", attn_logit_softcapping=0.1)
    expected, _ = generated_logits(model)
    private.set_attention_implementation(model.config, "flash_attention_2")
    got, is_replayed = generated_logits(ferrule.accelerate(model))
    assert relative_error(got, expected) < 1e-5
    assert is_replayed
