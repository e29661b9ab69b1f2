"""DeepSeek V3.2, GLM-5 and Kimi Linear, beside the original models."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, DynamicCache

import ferrule
from any_model import tiny_config, tiny_model
from oracles import relative_error
from tiny_models import cache_name

needs_compact_indexer = pytest.mark.skipif(
    not hasattr(DynamicCache, "update_compressed_states"), reason="this Transformers caches sparse attention expanded"
)
SPARSE = [
    pytest.param(name, marks=needs_compact_indexer) for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
]
OPS = {"mla_indexer", "mla_sparse", "gated_delta_rule"}
OPTIONS = {"max_new_tokens": 6, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}


def generated(model, ids, **options):
    with ferrule.trace() as calls:
        logits = torch.stack(model.generate(ids, attention_mask=(ids > 0).long(), **OPTIONS, **options).logits)
    return logits, calls


@pytest.mark.parametrize("name", [*SPARSE, "KimiLinearForCausalLM"])
@pytest.mark.parametrize("hidden", [slice(0), slice(0, 12), slice(3, 6)], ids=["plain", "left padding", "a hole"])
def test_a_prompt_in_chunks_shares_its_cache_with_the_original_model(device, name, hidden):
    original = tiny_model(name).to(device)
    model, ids = ferrule.accelerate(copy.deepcopy(original)), torch.randint(3, 200, (2, 70), device=device)
    mask = torch.ones_like(ids)
    mask[0, hidden] = 0
    with torch.no_grad(), ferrule.trace() as calls:
        expected = original(ids, attention_mask=mask)
        cache, parts = {cache_name(expected): DynamicCache(config=model.config)}, []
        for each, begin, end in (
            (model, 0, 10),
            (original, 10, 20),
            (model, 20, 60),
            (model, 60, 61),
            (original, 61, 70),
        ):
            parts.append(each(ids[:, begin:end], attention_mask=mask[:, :end], **cache).logits)
    assert relative_error(torch.cat(parts, 1)[mask.bool()], expected.logits[mask.bool()]) < 1e-4
    assert {call.op for call in calls} & OPS == ({"gated_delta_rule"} if "Kimi" in name else OPS - {"gated_delta_rule"})


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_loops_that_reorder_or_crop_the_cache(name, options):
    original, ids = tiny_model(name), torch.randint(3, 200, (1, 7)).repeat(1, 3)
    expected, _ = generated(original, ids, **options)
    assert relative_error(generated(ferrule.accelerate(original), ids, **options)[0], expected) < 1e-4


@needs_compact_indexer
def test_layers_that_share_an_earlier_layer_s_choice():
    config = tiny_config(CONFIG_MAPPING["glm_moe_dsa"], indexer_types=["full", "shared"] * 2, initializer_range=0.2)
    original, ids = AutoModelForCausalLM.from_config(config).eval(), torch.randint(3, 200, (2, 20))
    expected, _ = generated(original, ids)
    got, calls = generated(ferrule.accelerate(original), ids)
    assert relative_error(got, expected) < 1e-4
    assert [sum(call.op == op for call in calls) for op in ("mla_indexer", "mla_sparse")] == [2 * 6, 4 * 6]


@needs_compact_indexer
def test_packed_sequences_do_not_see_each_other():
    original, ids = tiny_model("DeepseekV32ForCausalLM"), torch.randint(3, 200, (1, 30))
    named = {"position_ids": torch.cat([torch.arange(18), torch.arange(12)])[None], "use_cache": False}
    with torch.no_grad():
        expected = original(ids, **named).logits
        assert relative_error(ferrule.accelerate(original)(ids, **named).logits, expected) < 1e-4


def test_kimi_s_steps_are_replayed_with_their_gates_in_the_kernel(device):
    original, ids = tiny_model("KimiLinearForCausalLM").to(device), torch.randint(3, 200, (2, 40), device=device)
    expected, _ = generated(original, ids)
    got, calls = generated(ferrule.accelerate(original), ids)
    assert relative_error(got, expected) < 1e-4
    replayed = [call.op for call in calls if "replay: " in call.kernel]
    assert replayed.count("gated_delta_rule") == replayed.count("mla_decode") == 2 * 5
    assert not any("softplus" in op for op in replayed)
