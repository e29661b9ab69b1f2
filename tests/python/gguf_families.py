"""A tiny model of each class that has a GGUF architecture, and llama.cpp's converter and logits as oracles."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from any_model import VOCABULARY, tiny_config
from ferrule.cli import main
from llama_cpp_vocabulary import find_library

HERE = Path(__file__).parent
IDS = [*range(5, 245, 12)]


def _layers(*kinds, suffix="_attention"):
    return {"layer_types": [kind + suffix for kind in kinds]}


_WIDE_HEADS = {"head_dim": 32}
_GEMMA = {"query_pre_attn_scalar": 16}
_SCALES = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2}
_NORMALISED = {"norm_topk_prob": True}
_GRANITE_HYBRID = _SCALES | _layers("linear", "full", "linear", "full") | {"position_embedding_type": "nope"}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_NO_MTP = {"num_nextn_predict_layers": 0}
_DELTANET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 3.0] * 4}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA4 = _layers("sliding", "full", "sliding", "full") | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
_SCALED = {"mscale": 1.0, "mscale_all_dim": 1.0}
_LATENT = {"rope_parameters": _YARN | _SCALED}
_NO_WINDOW = {"sliding_window": None}
_PLAIN = """llama qwen2 qwen3 gemma arcee glm4 olmo olmo2 smollm3 ernie4_5 seed_oss nemotron starcoder2 cohere
mamba falcon_mamba mamba2 jamba youtu"""
# A name is a model type, and what makes it a case of its own. The fields are added to those of `tiny_config`.
FAMILIES = {
    **{name: {} for name in _PLAIN.split()},
    "llama scaled": {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True} | _WIDE_HEADS,
    "mistral": _NO_WINDOW,
    "mixtral": {},
    "jais2": {"num_key_value_heads": 4},
    "glm": {"rms_norm_eps": 1e-5},
    "olmoe": {"num_key_value_heads": 4},
    "ministral3": {
        "rope_parameters": _YARN | _SCALED | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
    },
    "llama4_text": {"attention_chunk_size": 8192, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2},
    "phi": {"intermediate_size": 256, "num_key_value_heads": 4},
    "phi3": {"original_max_position_embeddings": 128},
    "phi3 long": {"rope_parameters": _LONG, "original_max_position_embeddings": 1024, "max_position_embeddings": 4096},
    "olmo3": {},
    "exaone4": _NO_WINDOW | _layers(*["full"] * 4),
    "hunyuan_v1_dense": {},
    "gpt2": {},
    "gpt_bigcode": {},
    "bloom": {},
    "gpt_neox": {},
    "stablelm": {"use_qkv_bias": True},
    "stablelm parallel": {"qk_layernorm": True, "use_parallel_residual": True, "num_key_value_heads": 4},
    "falcon": {"ffn_hidden_size": 256, "num_kv_heads": 1},
    "falcon new": {"ffn_hidden_size": 256, "num_kv_heads": 2, "new_decoder_architecture": True},
    "cohere normed": {"use_qk_norm": True, "num_hidden_layers": 64},
    "cohere2": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6},
    "gemma3n_text": {
        **{"num_hidden_layers": 25, "num_kv_shared_layers": 5, "intermediate_size": 96},
        **{
            "hidden_size_per_layer_input": 256,
            "laurel_rank": 64,
            "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15,
        },
    },
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "qwen2_moe": {},
    "qwen3_moe": _NORMALISED | {"num_local_experts": 8},
    "qwen3_next": _DELTANET,
    "qwen3_5_text": _DELTANET | {"rope_parameters": _SECTIONS},
    "qwen3_5_moe_text": _DELTANET | {"rope_parameters": _SECTIONS},
    "deepseek_v2": _LATENT | {"routed_scaling_factor": 1.5, "n_group": 1},
    "deepseek_v3": _LATENT | _NO_MTP,
    "gpt_oss": {"rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0}},
    "glm4_moe": _NO_MTP | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5},
    "dots1": _NORMALISED | _ROUTED | {"num_key_value_heads": 4},
    "afmoe": {"mup_enabled": True, "route_scale": 1.5},
    "ernie4_5_moe": {"intermediate_size": 128},
    "exaone_moe": {},
    "hunyuan_v1_moe": {},
    "minimax_m2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "dbrx": {},
    "mellum": {"num_local_experts": 8} | _layers("sliding", "sliding", "sliding", "full"),
    "hy_v3": {},
    "granite": _SCALES,
    "granitemoe": _SCALES,
    "granitemoeshared": _SCALES,
    "granitemoehybrid": _GRANITE_HYBRID | {"num_local_experts": 4},
    "granitemoehybrid dense": _GRANITE_HYBRID
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 32},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"], "n_groups": 2},
    "nemotron_h experts": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "mamba2 groups": {"n_groups": 2},
    "granitemoehybrid groups": _GRANITE_HYBRID | {"num_local_experts": 4, "mamba_n_groups": 2},
    "falcon_h1": {"mamba_norm_before_gate": False, "mamba_rms_norm": True, "mamba_n_groups": 2, "head_dim": 16},
    "solar_open": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
    "glm4_moe_lite": {},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granite_swa": _SCALES,
    "granite_swa unrotated": _SCALES | {"layer_rope_theta": [0, 1e4, 1e4, 1e4]},
    "granitemoe_swa": _SCALES,
    "cohere2_moe": {"expert_selection_fn": "sigmoid", "rms_norm_eps": 1e-5, "prefix_dense_intermediate_size": 128}
    | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"], "num_shared_experts": 1, "num_key_value_heads": 2},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
}
# The converter reads the fields that the makers' own config files have.
_PUBLISHED_FIELDS = {
    "gpt2": {"n_ctx": 128},
    "gpt_neox": {"rotary_pct": 0.25},
    "cohere2": {"rotary_pct": 1.0},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid"},
    "hunyuan_v1_moe": {"moe_intermediate_size": [96] * 4, "num_shared_expert": [1] * 4, "moe_topk": [2] * 4},
    **{name: {"scoring_func": "sigmoid"} for name in ("dots1", "deepseek_v3", "exaone_moe", "solar_open")},
    "glm4_moe_lite": {"scoring_func": "sigmoid", "first_k_dense_replace": 1},
    "afmoe": {"score_func": "sigmoid", "route_norm": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}


def randomize(model):
    """As initialised, attention is nearly uniform and biases are zero, which would hide most faults."""
    for values in model.state_dict().values():
        if values.is_floating_point() and values.dim() >= 2:
            values.normal_(std=max(values.shape[-2:]) ** -0.5)
        elif values.is_floating_point():
            values.add_(torch.randn_like(values), alpha=0.1)
    return model.eval()


def family_model(name, **changes):
    kind = name.split()[0]
    if kind not in CONFIG_MAPPING_NAMES:
        pytest.skip(f"this Transformers has no {kind}")
    torch.manual_seed(0)
    config = tiny_config(
        getattr(transformers, CONFIG_MAPPING_NAMES[kind]), **json.loads(json.dumps(FAMILIES[name] | changes))
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    if name.endswith("groups") and not any(hasattr(each, "group_size") for each in model.modules()):
        pytest.skip("this Transformers has no grouped norm for Mamba 2")
    for layer in model.model.layers if kind == "gemma3n_text" else ():
        # With whole branches, so deep a random model would magnify llama.cpp's rounding.
        for module in (layer.post_attention_layernorm, layer.post_feedforward_layernorm, layer.self_attn.q_norm):
            module.weight.data.fill_(0.2)
        # The makers' files have these in every layer.
        for module in {"k_proj", "v_proj", "k_norm"} - layer.self_attn._modules.keys():
            setattr(layer.self_attn, module, copy.deepcopy(getattr(model.model.layers[0].self_attn, module)))
    return randomize(model)


def byte_tokenizer(template=None):
    """Three special tokens stand in for three bytes that no text has."""
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set("\xfd\xfe\xff"))
    backend = Tokenizer(models.BPE({text: index for index, text in enumerate(["<p>", "<s>", "</s>", *alphabet])}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    assert backend.get_vocab_size() == VOCABULARY
    special = {"pad_token": "<p>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def save_checkpoint(model, folder, template=None):
    model.save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return folder


def quantized_file(model, folder, kind, *options, template=None):
    checkpoint, path = save_checkpoint(model, folder / "checkpoint", template), folder / f"{kind}.gguf"
    assert main(["quantize", str(checkpoint), str(path), "--type", kind, "--device", "cpu", *options]) == 0
    return path


def logits_of(model, **inputs):
    with torch.no_grad():
        return model(torch.tensor([IDS], device=model.device), use_cache=False, **inputs).logits[0].float().cpu()


class Converter:
    def __init__(self):
        if not (folder := os.environ.get("FERRULE_TEST_CONVERTER_DIR")):
            pytest.skip("FERRULE_TEST_CONVERTER_DIR names no folder with llama.cpp's converter")
        command = [sys.executable, HERE / "llama_cpp_converter.py", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def convert(self, model, folder, name="m.gguf", *, is_tower=False):
        checkpoint = save_checkpoint(model, folder / "checkpoint")
        if model.config.model_type == "qwen3_vl_moe":  # The makers' files have the experts transposed.
            state = {
                key: each.mT.contiguous() if ".experts." in key else each for key, each in model.state_dict().items()
            }
            save_file(state, checkpoint / "model.safetensors")
        fields = json.loads((checkpoint / "config.json").read_text())
        image = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (checkpoint / "preprocessor_config.json").write_text(json.dumps(image))
        published = _PUBLISHED_FIELDS.get(fields["model_type"], {})
        if pattern := getattr(model.config, "hybrid_override_pattern", None):
            unused = dict.fromkeys(
                () if "E" in pattern else ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
            )
            published = unused | {"hybrid_override_pattern": pattern}
        job = [str(checkpoint), str(folder / name), is_tower, published]
        print(json.dumps(job), file=self.process.stdin, flush=True)
        error = json.loads(self.process.stdout.readline())
        assert error is None, error
        return folder / name


def llama_cpp_logits(path):
    """After the last of `IDS`. None if this release does not know the architecture."""
    command = [sys.executable, "-S", HERE / "llama_cpp_logits.py", find_library()._name, path, *map(str, IDS)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if "unknown model architecture" in process.stderr:
        return None
    assert process.returncode == 0, [
        line for line in process.stderr.splitlines() if "error" in line or "ASSERT" in line
    ]
    return torch.tensor(json.loads(process.stdout))
