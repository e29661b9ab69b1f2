"""Small random models of each family, and GGUF files of them in llama.cpp's conventions."""

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import oracles
from ferrule import QuantType

MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3": "gemma3_text",
    "qwen3moe": "qwen3_moe",
    "deepseek_v2": "deepseek_v2",
    "deepseek_v3": "deepseek_v3",
    "youtu": "youtu",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_DEEPSEEK = _LATENT | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
LATENT = {
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK | {"n_group": 4, "topk_group": 2},
    "youtu": _LATENT,
}
HYBRID = {"qwen35": _DELTA_NET, "qwen35moe": _DELTA_NET | _EXPERTS, "qwen3_next": _DELTA_NET | _EXPERTS}
# The families that `load` reads from no GGUF file.
CHECKPOINT_ONLY = ["gemma2", "qwen3_next"]
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab"]


def _is_offset(architecture, name):
    return architecture in ("gemma3", *HYBRID) and "norm" in name and "linear_attn" not in name


def original_model(architecture, **overrides):
    fields = {
        "vocab_size": len(TOKENS),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 6 if architecture == "gemma3" else 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32 if architecture in ("qwen3", "gemma3") else 16,
        "max_position_embeddings": 256,
        "tie_word_embeddings": architecture in ("qwen3", "gemma3"),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    if architecture == "gemma3":
        fields |= {"sliding_window": 4, "query_pre_attn_scalar": 32}
    if architecture == "gemma2":
        fields |= {"sliding_window": 4}
    if architecture == "qwen3moe":
        fields |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    fields |= (HYBRID | LATENT).get(architecture, {}) | overrides
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(MODEL_TYPES.get(architecture, architecture), **fields)
    )
    for name, parameter in model.named_parameters():
        mean = -2.0 if name.endswith("A_log") else float("norm" in name and not _is_offset(architecture, name))
        parameter.data.normal_(mean, parameter.shape[-1] ** -0.5 if parameter.dim() >= 2 else 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.2)
    return model.eval()


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _latent_settings(config):
    settings = {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "rope.dimension_count": config.qk_rope_head_dim,
        "leading_dense_block_count": getattr(config, "first_k_dense_replace", config.num_hidden_layers),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", config.intermediate_size),
        "expert_shared_count": getattr(config, "n_shared_experts", 0),
    }
    if "mscale_all_dim" in config.rope_parameters:
        settings["rope.scaling.yarn_log_multiplier"] = config.rope_parameters["mscale_all_dim"] / 10
    if config.model_type == "youtu":
        return settings
    return settings | {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_gating_func": 1 if config.model_type == "deepseek_v2" else 2,
    }


def _hybrid_settings(config):
    turned = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_count": turned,
        "rope.dimension_sections": [11, 11, 10, 0],
    }


def gguf_metadata(config, architecture):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if architecture == "qwen35moe":
        settings["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    else:
        settings["feed_forward_length"] = config.intermediate_size
    if architecture in HYBRID:
        settings |= _hybrid_settings(config)
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if architecture == "gemma3":
        settings["attention.sliding_window"] = config.sliding_window
    if architecture in ("qwen3moe", "qwen35moe"):
        settings |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
    if architecture == "deepseek2":
        settings |= _latent_settings(config)
    return {f"{architecture}.{key}": value for key, value in settings.items()} | {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.scores": [-float(index) for index in range(len(TOKENS))],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 5,
    }


def _stored_parameters(model):
    for key, buffer in model.named_buffers():
        if key.endswith("correction_bias"):
            yield key.replace("correction_bias", "correction.bias"), buffer
    for key, parameter in model.named_parameters():
        if "kv_b_proj" in key:
            keys, values = parameter.data.unflatten(0, (model.config.num_attention_heads, -1)).tensor_split(
                [model.config.qk_nope_head_dim], 1
            )
            yield key.replace("kv_b", "k_b"), keys.mT
            yield key.replace("kv_b", "v_b"), values
        elif key.endswith("experts.gate_up_proj"):
            yield from zip(
                (key.replace("gate_up_proj", f"{part}_proj.weight") for part in ("gate", "up")),
                parameter.data.chunk(2, 1),
                strict=True,
            )
        else:
            yield key.replace("dt_bias", "dt_proj.bias") + ".weight" * key.endswith("experts.down_proj"), parameter.data


def _as_qwen35_stores_it(name, values, config):
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    order = [head % key_heads * (heads // key_heads) + head // key_heads for head in range(heads)]

    def tiled(rows, first=0):
        return torch.cat([rows[:first], *(rows[first:].chunk(heads)[head] for head in order)])

    kind = name.split(".")[-1 if name.endswith("ssm_a") else -2]
    if kind in ("attn_qkv", "ssm_conv1d"):
        return tiled(values.squeeze(1), 2 * key_heads * config.linear_key_head_dim)
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        return tiled(-values.exp() if kind == "ssm_a" else values)
    return values[0] if kind == "ffn_gate_inp_shexp" else values


def _value_columns(config):
    """For each column of a file's ssm_out, the model's."""
    columns = torch.arange(config.linear_num_value_heads * config.linear_value_head_dim)
    return _as_qwen35_stores_it("attn_gate.weight", columns, config)


def gguf_tensors(model, architecture, qtype, exceptions):
    """Rounds the model's own matrices to what the file holds, so that it serves as the oracle."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    tensors = {}
    for key, values in _stored_parameters(model):
        name = names.get_name(key, (".weight", ".bias"))
        if architecture in HYBRID:
            name = name.replace("ffn_norm", "post_attention_norm")
        fits = values.dim() >= 2 and values.shape[-1] % qtype.block_size == 0 and "gate_inp" not in name
        stored = next((kind for part, kind in exceptions if part in name), qtype) if fits else QuantType.F32
        columns = _value_columns(model.config) if "ssm_out" in name else slice(None)
        values[..., columns] = oracles.dequantize(oracles.quantize(values[..., columns], stored), stored)
        values = values[..., columns] + _is_offset(architecture, key)
        if architecture in HYBRID:
            values = _as_qwen35_stores_it(name, values, model.config)
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            first, second = values.unflatten(0, (-1, model.config.head_dim)).chunk(2, 1)
            values = torch.stack([first, second], 2).flatten(0, 2)
        tensors[name] = (oracles.quantize(values, stored), stored)
    return tensors


def write_gguf(
    path, model, architecture, qtype=QuantType.F32, edit=lambda metadata, tensors: None, exceptions=(), **options
):
    architecture = "deepseek2" if architecture in LATENT else architecture
    metadata, tensors = gguf_metadata(model.config, architecture), gguf_tensors(model, architecture, qtype, exceptions)
    edit(metadata, tensors)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture), **options)
    for key, value in metadata.items():
        is_count = type(value) is int
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, (data, stored) in tensors.items():
        writer.add_tensor(name, data.numpy(), raw_dtype=gguf.GGMLQuantizationType(stored))
    finish(writer)
    return path


def logits(model):
    ids = torch.arange(3, 243, 10).view(2, 12).to(model.device)
    with torch.no_grad():
        return model(ids).logits


def cache_name(output):
    return "cache" if "cache" in output else "past_key_values"
