"""Whole engines on the CPU. Each chosen token must be Transformers' best, within rounding, at its probability."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrule
from ferrule import QuantType
from test_models import MODELS as WHOLE_MODELS
from tiny_models import original_model, write_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LATENTS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "moe_intermediate_size": 64}
DELTA = WIDE | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
MODELS = {
    "llama": (WIDE, {"rms_norm", "add_rms_norm"}),
    "qwen35": (DELTA, {"add_rms_norm", "gated_rms_norm", "causal_conv1d", "gated_delta_rule"}),
    "deepseek_v2": (WIDE | LATENTS, {"add_rms_norm", "mla_write_cache", "mla_prefill", "mla_decode"}),
}
OPTIONS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 28}
NEW_TOKENS = 12


def variables_for(ranks):
    cores = sorted(os.sched_getaffinity(0))
    binding = {"VLLM_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[1]}"}
    placement = binding if ranks > 1 else {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # One process starts sooner.
    return os.environ | placement | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "VLLM_NO_USAGE_STATS": "1"}


@pytest.fixture
def generate(tmp_path):
    def run(model, prompts, ranks=1, variables=None, **options):
        options = OPTIONS | {"model": str(model), "tensor_parallel_size": ranks, "skip_tokenizer_init": True} | options
        job = tmp_path / "job.json"
        job.write_text(json.dumps({"options": options, "prompts": prompts, "new_tokens": NEW_TOKENS}))
        process = subprocess.run(
            [sys.executable, Path(__file__).with_name("engine.py"), job],
            env=variables_for(ranks) | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")} | (variables or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        (tmp_path / "log").write_text(process.stdout)
        if process.returncode != 0:
            raise RuntimeError(process.stdout)
        return json.loads(job.read_text()) | {"log": process.stdout}

    return run


def random_prompts():
    return [torch.randint(3, 250, (length,)).tolist() for length in (1, 7, 70, 150)]


def saved(architecture, folder, **overrides):
    original = original_model(architecture, **MODELS[architecture][0] | overrides)
    original.save_pretrained(folder)
    return original


def assert_greedy(result, original, prompts, error):
    for prompt, tokens, logprobs in zip(prompts, result["tokens"], result["logprobs"], strict=True):
        expected = original(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(-1)
        chosen = expected[range(NEW_TOKENS), tokens]
        assert (expected.amax(-1) - chosen).max() <= error
        assert (torch.tensor(logprobs) - chosen).abs().max() <= error


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("architecture", MODELS)
def test_a_random_model(generate, tmp_path, architecture, ranks):
    original, prompts = saved(architecture, tmp_path), random_prompts()
    result = generate(tmp_path, prompts, ranks)
    assert [MODELS[architecture][1] - set(ops) for ops in result["ops"]] == [set()] * ranks
    assert "leaves replay" not in result["log"]
    assert result["log"].count(f"Ferrule {ferrule.__version__} replaces") == 1
    assert_greedy(result, original, prompts, 2e-3)


@pytest.mark.parametrize(("name", "op"), [("deepseek_v32", "mla_sparse"), ("kimi_linear", "gated_delta_rule")])
def test_a_model_that_vllm_alone_cannot_run_here(generate, tmp_path, name, op):
    original, prompts = WHOLE_MODELS[name][0](), [ids[:100] for ids in random_prompts()]
    original.save_pretrained(tmp_path)
    # In one process, vLLM 0.33 cannot start a worker once Kimi's module has imported numba.
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    result = generate(tmp_path, prompts, variables=variables, max_model_len=128, enable_prefix_caching=False)
    assert op in result["ops"][0]
    assert_greedy(result, original, prompts, 2e-3)


@pytest.mark.hub
def test_smollm2_gives_the_same_tokens_as_without(generate):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompts = tokenizer(["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 9]).input_ids
    ours, own = (generate(SMOL, prompts, variables={"FERRULE_VLLM_DISABLE": off}) for off in ("", "all"))
    assert own["ops"] == [[]]
    assert {"linear", "paged_attention", "add_rms_norm+linear+glu"} <= set(ours["ops"][0])
    assert ours["tokens"] == own["tokens"]


@pytest.mark.hub
def test_smollm2_on_two_ranks(generate, tmp_path):
    """vLLM cannot share out its 9 heads and 3 key heads. A fourth group, which adds zeros, changes no result."""
    original = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    added = {"q_proj": (0, 0, 0, 192), "k_proj": (0, 0, 0, 64), "v_proj": (0, 0, 0, 64), "o_proj": (0, 192)}
    weights = load_file(Path(snapshot_download(SMOL, allow_patterns="*.safetensors"), "model.safetensors"))
    save_file(
        {name: torch.nn.functional.pad(data, added.get(name.split(".")[-2], ())) for name, data in weights.items()},
        tmp_path / "model.safetensors",
    )
    config = original.config.to_dict() | {"num_attention_heads": 12, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompts = AutoTokenizer.from_pretrained(SMOL)(["The capital of France is", "def fibonacci(n):"]).input_ids
    assert_greedy(generate(tmp_path, prompts, 2), original, prompts, 2e-3)


def test_compiled_mode_and_its_cache(generate, tmp_path):
    original, prompts = saved("qwen35", tmp_path), random_prompts()
    for disabled in ("linear", ""):
        result = generate(tmp_path, prompts, variables={"FERRULE_VLLM_DISABLE": disabled}, enforce_eager=False)
        assert {"linear", "gated_delta_rule"} - set(result["ops"][0]) == {disabled} - {""}
        assert "leaves replay" not in result["log"]
        assert_greedy(result, original, prompts, 2e-3)


def test_mla_can_be_disabled_in_vllm(generate, tmp_path):
    original, prompts = saved("deepseek_v2", tmp_path), random_prompts()
    result = generate(tmp_path, prompts, variables={"VLLM_MLA_DISABLE": "1"})
    assert not [op for op in result["ops"][0] if op.startswith("mla_")]
    assert_greedy(result, original, prompts, 2e-3)


def test_drafts_of_an_mtp_head_and_prompts_in_chunks(generate, tmp_path):
    original, prompts = saved("qwen35", tmp_path, mtp_num_hidden_layers=1), random_prompts()
    weights = load_file(tmp_path / "model.safetensors")
    head = {"mtp.layers.0." + name.split("layers.1.")[1]: data for name, data in weights.items() if "layers.1." in name}
    head |= {f"mtp.{name}.weight": torch.zeros(128) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    head = {name: data.clone() for name, data in head.items()} | {"mtp.fc.weight": torch.randn(128, 256) / 16}
    save_file(weights | head, tmp_path / "model.safetensors")
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    # With drafts, vLLM's cache of prefixes needs triton-cpu.
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "enable_prefix_caching": False}
    result = generate(tmp_path, prompts, speculative_config=drafts, **options)
    assert_greedy(result, original, prompts, 2e-3)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"enforce_eager": False}),
        ("qwen35", {}),
        ("deepseek_v2", {}),
        ("deepseek_v2", {"enable_expert_parallel": True}),
    ],
)
def test_a_gguf_file_on_two_ranks(generate, tmp_path, architecture, options):
    # With all experts chosen, rounding cannot change the choice.
    original, prompts = saved(architecture, tmp_path, num_experts_per_tok=8), random_prompts()
    result = generate(write_gguf(tmp_path / "m.gguf", original, architecture, QuantType.Q8_0), prompts, 2, **options)
    assert all(
        "quantized_matmul" in ops and ("quantized_moe" in ops) == ("deep" in architecture) for ops in result["ops"]
    )
    assert_greedy(result, original, prompts, 0.15)


def test_a_cut_through_a_block_is_refused(generate, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", saved("llama", tmp_path, intermediate_size=96), "llama", QuantType.Q8_0)
    with pytest.raises(RuntimeError, match="down_proj cannot be cut between the ranks: each would get 48 values"):
        generate(path, random_prompts(), 2)
