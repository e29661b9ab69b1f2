"""Whole models of vLLM over our parts, beside Transformers' models."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DeepseekV32Config, GlmMoeDsaConfig, KimiLinearConfig
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

import ferrule
from any_model import tiny_config
from ferrule.runtime.backends import set_batch_invariant
from ferrule.vllm import invariance
from gguf_families import family_model, randomize
from oracles import relative_error
from runner import NATIVE, Runner
from tiny_models import original_model

# Prompts, a prompt's second chunk beside decodes, and then enough equal steps for some to be replayed.
STEPS = [[20, 70], [1, 9, 33], *[[1, 1, 1]] * 6]
LATENTS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SPARSE = {"index_topk": 16, "index_n_heads": 16, "index_head_dim": 128, "topk_method": "noaux_tc"}
SPARSE |= {"scoring_func": "sigmoid"}
PAGED = {"paged_attention", "paged_write_cache", "linear"}
MODELS = {
    "llama": (lambda: original_model("llama"), {"glu", *PAGED}),
    "qwen3": (lambda: original_model("qwen3"), {"rope", "glu", *PAGED}),
    "softcap and window": (lambda: family_model("gemma2"), {"glu", *PAGED}),
    "experts": (lambda: original_model("qwen3moe"), {"quantized_moe", "moe_combine"}),
    "sinks and expert biases": (lambda: family_model("gpt_oss"), {"quantized_moe", *PAGED}),
    "adjacent pairs": (lambda: family_model("glm4"), {"rope"}),
    "deepseek_v32": (lambda: random_model(DeepseekV32Config, **SPARSE), {"mla_sparse", "mla_indexer"}),
    "kimi_linear": (lambda: kimi_linear(), {"gated_delta_rule", "mla_decode"}),
    "glm_moe_dsa": (
        lambda: random_model(GlmMoeDsaConfig, indexer_rope_interleave=True, **SPARSE),
        {"mla_sparse", "mla_indexer"},
    ),
}


def random_model(kind, **fields):
    return randomize(AutoModelForCausalLM.from_config(tiny_config(kind, **fields)))


def kimi_linear():
    """vLLM reads the fields that the makers' config has."""
    model = random_model(KimiLinearConfig, mlp_layer_types=["sparse"] * 4, **LATENTS)
    config = model.config
    full, linear = (
        [i + 1 for i, each in enumerate(config.layer_types) if each == kind]
        for kind in ("full_attention", "linear_attention")
    )
    sizes = {"head_dim": config.linear_head_dim, "num_heads": config.linear_num_heads, "short_conv_kernel_size": 4}
    config.linear_attn_config = sizes | {"full_attn_layers": full, "kda_layers": linear}
    config.mla_use_nope = True
    vars(config).update({theirs: getattr(config, ours) for ours, theirs in config.attribute_map.items()})
    return model


def assert_follows(runner, original, error=1e-4, steps=STEPS):
    ids = torch.randint(3, 200, (3, 100))
    with ferrule.trace() as calls:
        got = runner.logits(ids, steps)
    for request, logits in zip(ids, got, strict=True):
        assert relative_error(logits, original(request[None, : len(logits)]).logits[0]) < error
    return calls


def replayed(calls):
    return [call for call in calls if call.kernel.startswith("replay")]


@pytest.mark.parametrize("name", MODELS)
def test_prompts_and_replayed_steps(configure, name):
    make, ops = MODELS[name]
    original = make()
    calls = assert_follows(Runner(configure(original, **NATIVE)), original)
    assert ops <= {part for call in calls for part in call.op.split("+")}
    assert replayed(calls) or name == "kimi_linear"  # Its KDA layer reads the step's metadata itself.


def test_kda_with_a_bounded_gate(configure, monkeypatch):
    layer = next(iter(Runner(configure(kimi_linear(), **NATIVE)).layers.values()))
    layer.gate_lower_bound, seen = -5.0, []
    monkeypatch.setattr(layer, "mix", lambda qkv, g, beta, out, **gate: seen.extend((g, beta, gate)))
    g, beta = torch.randn(1, 3, layer.num_heads, layer.head_dim), torch.randn(1, 3, layer.num_heads)
    layer._forward(None, g, g[0], beta, torch.ones_like(g))
    rates = layer.A_log.exp().repeat_interleave(layer.head_dim)
    torch.testing.assert_close(seen[0].flatten(1), -5 * torch.sigmoid(rates * (g[0].flatten(1) + layer.dt_bias)))
    torch.testing.assert_close(seen[1:], [beta[0].sigmoid(), {}])


@pytest.mark.parametrize(("counts", "is_whole"), [([2, 2, 2], True), ([1, 3, 2], False)])
def test_attention_is_recorded_too_if_all_requests_have_as_many_tokens(configure, counts, is_whole):
    original = original_model("qwen3")
    # Steps with as many tokens in all, which must not share a recording.
    calls = assert_follows(
        Runner(configure(original, **NATIVE)), original, steps=[[3, 3], *[counts] * 5, [3, 3], [2, 2, 2]]
    )
    assert any(call.op == "paged_attention" for call in replayed(calls)) == is_whole
    assert any(call.op.startswith("vllm.") for call in replayed(calls)) != is_whole


def test_an_fp8_cache(configure):
    original = original_model("llama")
    runner = Runner(configure(original, kv_cache_dtype="fp8", **NATIVE))
    for layer in runner.layers.values():
        layer._k_scale.fill_(0.05)
        layer._v_scale.fill_(0.02)
    assert_follows(runner, original, 0.08)


def test_a_replay_follows_new_weights_and_hooks(configure):
    original = original_model("qwen3")
    runner = Runner(configure(original, **NATIVE))
    assert_follows(runner, original)
    ours, theirs = runner.model.model.layers[0], original.model.layers[0]
    ours.input_layernorm.weight.data.copy_(theirs.input_layernorm.weight.normal_())
    ours.mlp.down_proj.weight = torch.nn.Parameter(theirs.mlp.down_proj.weight.normal_(0, 0.1).clone())
    assert replayed(assert_follows(runner, original))
    seen = []
    with ours.mlp.register_forward_hook(lambda *_: seen.append(1)):
        assert not replayed(assert_follows(runner, original))
    assert len(seen) == len(STEPS)


def _reads_metadata(x):
    return x * (len(get_forward_context().attn_metadata) > 0)


@pytest.mark.parametrize(
    "change", [_reads_metadata, lambda x: x * (x.data_ptr() > 0), lambda x: x * x.isfinite().all().item()]
)
def test_a_model_that_cannot_be_replayed_still_runs(configure, monkeypatch, change):
    original = original_model("qwen3")
    runner = Runner(configure(original, **NATIVE))
    kind = type(runner.model.model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: forward(self, change(x)))
    assert not replayed(assert_follows(runner, original))


def test_recordings_stay_within_their_memory(configure, monkeypatch):
    monkeypatch.setattr("ferrule.vllm.replay.steps.MAX_BYTES", 1)
    runner, ids = Runner(configure(**NATIVE)), torch.randint(3, 200, (3, 100))

    def is_replayed(counts):
        with ferrule.trace() as calls:
            runner.step(ids, counts)
        return bool(replayed(calls))

    assert [is_replayed(counts) for counts in [[1]] * 5 + [[1, 1]] * 4 + [[1]]] == [
        *[False, False, False, True, True],
        *[False, False, False, True],
        False,
    ]


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_batch_invariance(configure, monkeypatch, request, architecture):
    hook = "set_additional_forward_context"
    monkeypatch.setattr(type(current_platform), hook, getattr(current_platform, hook))
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True)
    request.addfinalizer(lambda: set_batch_invariant(False))
    invariance.install()
    runner, ids = Runner(configure(original_model(architecture), **NATIVE)), torch.randint(3, 200, (3, 100))
    alone, together = (
        runner.logits(ids, [[20], *[[1]] * 6]),
        runner.logits(ids, [[20, 70, 33], [1, 9, 1], *[[1, 1, 1]] * 5]),
    )
    assert torch.equal(alone[0], together[0])
