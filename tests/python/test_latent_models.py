"""DeepSeek's and Youtu's attention and routing, beside the original models."""

import copy

import pytest
import torch
from transformers import DynamicCache

import ferrule
from ferrule import QuantType
from oracles import quantize, relative_error
from tiny_models import LATENT, cache_name, logits, original_model, write_gguf

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
V2_LITE_LAYERS = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 6,
    "max_position_embeddings": 163840,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}


def test_v2_lite_s_shapes_over_prefill_and_64_steps(device):
    original = original_model("deepseek_v2", **V2_LITE_LAYERS).to(device)
    model = ferrule.accelerate(copy.deepcopy(original))
    ids = torch.randint(3, 200, (1, 70), device=device)
    with ferrule.trace() as calls, torch.no_grad():
        got = model.generate(
            ids, max_new_tokens=65, eos_token_id=None, return_dict_in_generate=True, output_logits=True
        )
        expected = original(got.sequences[:, :-1]).logits[0]
        assert relative_error(model(ids).logits[0], expected[:70]) < 1e-4
    assert relative_error(torch.cat(got.logits), expected[69:]) < 1e-4
    assert sum(call.op == "mla_decode" and "replay" in call.kernel for call in calls) == 2 * 64
    assert sum(call.op == "mla_plan" for call in calls) == 64


@pytest.mark.parametrize("architecture", LATENT)
@pytest.mark.parametrize(
    ("hidden", "cuts", "ops"),
    [
        (slice(0), [90, 91], {"mla_prefill", "mla_decode"}),
        (slice(0, 12), [10, 80, 85], {"mla_prefill", "mla_decode"}),
        (slice(3, 6), [20], {"mla_prefill"}),
        (slice(95, 100), [], set()),
    ],
    ids=["plain", "left padding", "a hole", "right padding"],
)
def test_a_prompt_in_chunks(device, architecture, hidden, cuts, ops):
    original = original_model(architecture).to(device)
    ids = torch.randint(3, 200, (2, 100), device=device)
    mask = torch.ones_like(ids)
    mask[0, hidden] = 0
    with torch.no_grad(), ferrule.trace() as calls:
        expected = original(ids, attention_mask=mask)
        model, cache, parts = ferrule.accelerate(original), {cache_name(expected): DynamicCache()}, []
        for begin, end in zip([0, *cuts], [*cuts, 100], strict=True):
            parts.append(model(ids[:, begin:end], attention_mask=mask[:, :end], **cache).logits)
    assert relative_error(torch.cat(parts, 1)[mask.bool()], expected.logits[mask.bool()]) < 2e-5
    assert {call.op for call in calls} & {"mla_prefill", "mla_decode"} == ops


def test_a_watched_up_projection_is_called_at_every_step():
    original = original_model("youtu")
    original.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, __, result: result * 2)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    ids = torch.tensor([[5, 6, 7]])
    expected = original.generate(ids, **options).logits
    assert (
        relative_error(torch.cat(ferrule.accelerate(original).generate(ids, **options).logits), torch.cat(expected))
        < 2e-5
    )


def test_an_older_file_with_a_whole_up_projection_and_a_draft_block(tmp_path):
    original = original_model("deepseek_v3")

    def edit(metadata, tensors):
        for part in ("key", "value"):
            metadata[f"deepseek2.attention.{part}_length"] = metadata.pop(f"deepseek2.attention.{part}_length_mla")
        for i, layer in enumerate(original.model.layers):
            del tensors[f"blk.{i}.attn_k_b.weight"], tensors[f"blk.{i}.attn_v_b.weight"]
            weight = layer.self_attn.kv_b_proj.weight.data
            tensors[f"blk.{i}.attn_kv_b.weight"] = quantize(weight, QuantType.F32), QuantType.F32
        metadata |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
        tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]

    model, _ = ferrule.load(write_gguf(tmp_path / "m.gguf", original, "deepseek_v3", edit=edit), device="cpu")
    assert relative_error(logits(model), logits(original)) < 1e-5


def test_a_file_s_experts_stay_quantised_and_replay(device, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", original_model("deepseek_v2"), "deepseek_v2", QuantType.Q4_0)
    model, _ = ferrule.load(path, device=device)
    assert model.model.layers[1].mlp.experts.down_proj.weight.qtype == QuantType.Q4_0
    with ferrule.trace() as calls:
        model.generate(torch.tensor([[5, 6]], device=device), min_new_tokens=3, max_new_tokens=3)
    assert any(call.op.startswith("moe_route") and "replay" in call.kernel for call in calls)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expert_gating_func", 3),
        ("expert_weights_norm", True),
        ("expert_group_count", 3),
        ("expert_group_used_count", 2),
        ("rope.dimension_count", 48),
        ("attention.temperature_scale", 0.1),
        ("nextn_predict_layers", 2),
    ],
)
def test_settings_that_the_model_cannot_follow(tmp_path, key, value):
    change = {f"deepseek2.{key}": value}
    path = write_gguf(
        tmp_path / "m.gguf", original_model("deepseek_v2"), "deepseek_v2", edit=lambda m, _: m.update(change)
    )
    with pytest.raises(ValueError, match=f"deepseek2.{key} must be"):
        ferrule.load(path)
