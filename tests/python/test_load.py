import json
import shutil
import subprocess
import sys
from itertools import product

import pytest
import torch

import ferrule
from ferrule import QuantType
from oracles import quantize, relative_error
from tiny_models import HYBRID, MODEL_TYPES, logits, original_model, write_gguf

YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
VARIATIONS = [
    *((architecture, {}) for architecture in MODEL_TYPES),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("qwen35", {"linear_num_value_heads": 2}),
    ("qwen35", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}),
    ("qwen3", {"rope_parameters": YARN}),
    ("deepseek_v2", {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}),
    ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "q_lora_rank": None}),
    ("gemma3", {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default"}}}),
]


@pytest.mark.parametrize(("architecture", "overrides"), VARIATIONS)
@pytest.mark.parametrize(("qtype", "error"), [(QuantType.F32, 1e-5), (QuantType.F16, 0.02), (QuantType.Q8_0, 0.04)])
def test_gguf_gives_the_original_logits(device, tmp_path, architecture, overrides, qtype, error):
    if architecture in ("qwen3moe", "qwen35moe") and qtype != QuantType.F32:
        overrides = overrides | {"num_experts_per_tok": 4}  # All of them: rounding can change a close choice.
    original = original_model(architecture, **overrides)
    model, _ = ferrule.load(
        write_gguf(tmp_path / "m.gguf", original, architecture, qtype), device=device, dtype="float32"
    )
    assert type(model) is type(original)
    if architecture in ("qwen3moe", "qwen35moe", "deepseek_v2", "deepseek_v3") and device == "cuda":
        error = max(error, 0.01)  # Tensor cores take even F32 experts as bf16.
    if architecture in HYBRID and qtype == QuantType.Q8_0:
        error *= 2  # The norm of a small head's result magnifies the rounding of activations.
    assert relative_error(logits(model), logits(original)) < error
    assert isinstance(model.lm_head.weight, ferrule.PackedWeight) == (qtype != QuantType.F32)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == original.config.tie_word_embeddings


@pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp's llama-simple is not on PATH")
@pytest.mark.parametrize(("architecture", "overrides"), VARIATIONS)
def test_gguf_gives_llama_cpp_s_greedy_bytes(tmp_path, architecture, overrides):
    original = original_model(architecture, **overrides | {"tie_word_embeddings": False})
    original.lm_head.weight.data[:3] = original.lm_head.weight.data[259:] = 0  # Only byte tokens are to come.
    path = write_gguf(tmp_path / "m.gguf", original, architecture)
    model, tokenizer = ferrule.load(path, device="cpu")
    prompt = tokenizer("ab, a prompt", return_tensors="pt")
    new = model.generate(**prompt, max_new_tokens=8)[0, -8:]
    printed = subprocess.run(["llama-simple", "-m", path, "-n", "8", "ab, a prompt"], capture_output=True).stdout
    assert printed == b"<s> ab, a prompt" + bytes((new - 3).tolist()).replace(b"\0", b"") + b"\n"


MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def merge(_, tensors):
    for layer, kind, (whole, parts) in product(range(2), ("weight", "bias"), MERGES.items()):
        if f"blk.{layer}.{parts[0]}.{kind}" in tensors:
            data, types = zip(*(tensors.pop(f"blk.{layer}.{part}.{kind}") for part in parts), strict=True)
            tensors[f"blk.{layer}.{whole}.{kind}"] = torch.cat(data, int("exps" in whole)), types[0]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3moe", "qwen35", "qwen35moe"])
@pytest.mark.parametrize("qtype", [QuantType.F32, QuantType.Q8_0])
def test_merged_tensors(tmp_path, architecture, qtype):
    original = original_model(architecture, attention_bias=True)
    plain, _ = ferrule.load(write_gguf(tmp_path / "a.gguf", original, architecture, qtype), device="cpu")
    merged, _ = ferrule.load(write_gguf(tmp_path / "b.gguf", original, architecture, qtype, merge), device="cpu")
    assert torch.equal(logits(merged), logits(plain))


def test_llama_3_frequency_divisors(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    original = original_model("llama", rope_parameters=rope | {"original_max_position_embeddings": 16})
    divisors = 5e5 ** -(torch.arange(0, 16, 2) / 16) / original.model.rotary_emb.inv_freq
    added = {"rope_freqs.weight": (quantize(divisors, QuantType.F32), QuantType.F32)}
    path = write_gguf(tmp_path / "m.gguf", original, "llama", edit=lambda _, tensors: tensors.update(added))
    assert relative_error(logits(ferrule.load(path, device="cpu")[0]), logits(original)) < 1e-5


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3moe"])
def test_mixed_types_in_a_split_file_from_the_hub(device, tmp_path, monkeypatch, architecture):
    original = original_model(architecture)
    types = {
        "attn_q.": "Q4_0",
        "attn_k.": "BF16",
        "attn_v.": "F16",
        "ffn_up": "MXFP4",
        "ffn_down": "Q5_1",
        "token_embd": "Q5_0",
    }
    exceptions = [(part, QuantType[name]) for part, name in types.items()]
    (tmp_path / "hub").mkdir()
    write_gguf(
        tmp_path / "hub/m.gguf", original, architecture, QuantType.Q8_0, exceptions=exceptions, split_max_tensors=16
    )

    def download(repository, name, **_):
        assert repository == "maker/model-GGUF"
        return shutil.copy(tmp_path / "hub" / name, tmp_path / name)

    monkeypatch.setattr("ferrule.transformers.loading.hub.hf_hub_download", download)
    model, _ = ferrule.load("maker/model-GGUF", gguf_file="m-00001-of-00002.gguf", device=device, dtype="float32")
    assert relative_error(logits(model), logits(original)) < 0.04
    assert {module.weight.qtype.name for module in model.modules() if hasattr(module, "shared")} == {
        "Q8_0",
        *types.values(),
    }


def test_a_split_file_in_a_folder_quantised_on_load(device, tmp_path):
    original = original_model("llama", intermediate_size=100)
    write_gguf(tmp_path / "m.gguf", original, "llama", split_max_tensors=11)
    model, _ = ferrule.load(tmp_path, gguf_file="m-00002-of-00002.gguf", quantize="q6_k", device=device)
    assert model.lm_head.weight.qtype == QuantType.Q8_0
    assert type(model.model.layers[0].mlp.down_proj) is torch.nn.Linear
    assert relative_error(logits(model), logits(original)) < 0.06


@pytest.fixture
def checkpoint(tmp_path):
    original = original_model("gemma3")
    _, tokenizer = ferrule.load(write_gguf(tmp_path / "m.gguf", original, "gemma3"))
    original.save_pretrained(tmp_path / "folder")
    tokenizer.save_pretrained(tmp_path / "folder")
    return original, tmp_path / "folder"


@pytest.mark.parametrize(("quantize", "error"), [(None, 1e-5), ("q8_0", 0.06)])
def test_checkpoint_folder(device, checkpoint, quantize, error):
    original, folder = checkpoint
    model, _ = ferrule.load(folder, quantize=quantize, device=device, dtype=torch.float32)
    with ferrule.trace() as calls:
        assert relative_error(logits(model), logits(original)) < error
    assert ("quantized_matmul" in {call.op for call in calls}) == bool(quantize)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "vit"}, "architecture must be a causal language model, got 'vit'"),
        ({"intermediate_size": 128}, r"down_proj.weight must have shape \[64, 128\], got \[64, 96\]"),
        ({"attention_bias": True}, "lacks the tensor"),
    ],
)
def test_bad_checkpoints(checkpoint, change, message):
    config = checkpoint[1] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        ferrule.load(checkpoint[1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, t: m.update({"general.architecture": "rwkv7"}), "architecture must be one of .*'rwkv7'"),
        (lambda m, t: m.update({"llama.feed_forward_length": 128}), r"ffn_gate.weight must have shape \[128, 64\]"),
        (lambda m, t: m.update({"llama.block_count": 2**30}), "block_count must be at most"),
        (lambda m, t: m.update({"llama.block_count": 1}), "blk.1.* no part of a llama model"),
        (lambda m, t: m.update({"llama.attention.head_count": 0}), "head_count must be a positive whole number"),
        (
            lambda m, t: merge(m, t) or m.update({"llama.attention.head_count_kv": 4}),
            r"attn_qkv.weight must have shape \[192, 64\]",
        ),
        (lambda m, t: m.pop("llama.embedding_length"), "embedding_length .* missing"),
        (lambda m, t: m.update({"tokenizer.ggml.model": "rwkv"}), "tokenizer.ggml.model must be"),
        (lambda m, t: t.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up.weight"),
        (lambda m, t: t.update({"output.weight": (t["output.weight"][0], QuantType.I32)}), "has the type I32"),
    ],
)
def test_bad_gguf_models(tmp_path, edit, message):
    with pytest.raises(ValueError, match=f"load: .*m.gguf: .*{message}"):
        ferrule.load(write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama", edit=edit))


MEASURE = """
import re, sys, ferrule
def resident(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
ferrule.load(sys.argv[1], device="cpu")  # Brings in all the imports.
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS")
model, _ = ferrule.load(sys.argv[2], device="cpu")
print(resident("VmRSS") - before, resident("VmHWM") - before)
"""


def test_memory_stays_near_the_file_s_size(tmp_path):
    small = write_gguf(tmp_path / "small.gguf", original_model("llama"), "llama", QuantType.Q8_0)
    original = original_model("llama", hidden_size=768, intermediate_size=3072, num_hidden_layers=6, vocab_size=16000)
    large = write_gguf(tmp_path / "large.gguf", original, "llama", QuantType.Q8_0)
    kept, peak = map(int, subprocess.check_output([sys.executable, "-c", MEASURE, small, large]).split())
    assert 0.8 < kept / large.stat().st_size <= 1.2
    assert peak / large.stat().st_size < 1.5


@pytest.mark.parametrize("from_file", [False, True])
def test_tying_a_quantised_model_again_changes_nothing(tmp_path, from_file):
    model = original_model("qwen3")
    if from_file:
        model, _ = ferrule.load(write_gguf(tmp_path / "m.gguf", model, "qwen3", QuantType.Q8_0))
    else:
        ferrule.accelerate(model, quantize="q8_0")
    before = logits(model)
    model.tie_weights()
    assert torch.equal(logits(model), before)
