"""Transformers' `generate_batch`, whose decode steps run in `paged_attention`."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, Gemma2Config, GenerationConfig

import ferrule
from any_model import tiny_config, tiny_model
from ferrule.transformers import private
from ferrule.transformers.attention import paged
from oracles import relative_error

PROMPTS = [list(range(3, 3 + length)) for length in (40, 1, 17, 5)]


def answers(model):
    config = GenerationConfig(max_new_tokens=20, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=32)
    results = model.generate_batch(PROMPTS, config, continuous_batching_config=batching, progress_bar=False)
    return [each.generated_tokens for each in results.values()]


def alone(model):
    prompts = (torch.tensor([each], device=model.device) for each in PROMPTS)
    return [model.generate(ids, max_new_tokens=20, eos_token_id=None)[0, -20:].tolist() for ids in prompts]


@pytest.mark.parametrize(
    ("name", "is_paged"), [("LlamaForCausalLM", True), ("Qwen3MoeForCausalLM", True), ("MistralForCausalLM", False)]
)
def test_each_request_gets_the_tokens_that_it_gets_alone(device, monkeypatch, name, is_paged):
    original = tiny_model(name).to(device)
    model, calls = ferrule.accelerate(copy.deepcopy(original)), []
    # A trace would miss the manager's thread.
    monkeypatch.setattr(paged, "paged_attention", lambda *a, **k: calls.append(1) or ferrule.paged_attention(*a, **k))
    assert answers(model) == alone(original)
    assert bool(calls) == (is_paged and private.has_block_tables())
    assert private.attention_implementation(model.config) == "ferrule"
    assert alone(model) == alone(original)


@pytest.mark.skipif(not private.has_block_tables(), reason="this Transformers batches with its own attention alone")
def test_eager_attention_with_a_cap_and_a_call_beside_the_batching():
    config = tiny_config(
        Gemma2Config, layer_types=["full_attention"] * 4, initializer_range=0.3, attn_logit_softcapping=1.0
    )
    original = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model, ids = ferrule.accelerate(copy.deepcopy(original)), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    assert answers(model) == alone(original)
    with model.continuous_batching_context_manager(continuous_batching_config=ContinuousBatchingConfig(num_blocks=8)):
        got, expected = (each(ids, attention_mask=ids > 0).logits[:, -1] for each in (model, original))
    assert relative_error(got, expected) < 1e-4
    assert private.attention_implementation(model.config) == "ferrule_eager"


def test_a_quantised_model(device):
    model = ferrule.accelerate(tiny_model("LlamaForCausalLM").to(device), quantize="q8_0")
    for prompt, answer in zip(PROMPTS, answers(model), strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]], device=device)).logits[0, -20:]
        # Rounded activations can turn a near tie.
        assert (logits.amax(1) - logits[range(20), answer]).max() < 0.3 * logits.std()
