"""Every causal language model of the installed Transformers, tiny and with random weights."""

import inspect
import math

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Of a class that several model types share, the one with the shortest config.
CAUSAL_LMS = {
    name: kind
    for kind, name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(), key=lambda each: each[0].endswith("text"))
}
VOCABULARY = 256
_MOST_PARAMETERS = 30_000_000

# A config gets each of these that it has a number for.
_SIZES = {
    "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim": 64,
    "lru_width attention_hidden_size input_embedding_size output_embedding_size conv_dim block_dim": 64,
    "intermediate_size ffn_dim n_inner d_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff": 96,
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size": 96,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks": 4,
    "num_decoder_layers num_encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads": 4,
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads kv_n_heads swa_num_key_value_heads num_global_key_value_heads": 2,
    "head_dim d_head kv_channels global_head_dim swa_head_dim v_head_dim swa_v_head_dim qk_nope_head_dim": 16,
    "qk_rope_head_dim rotary_dim": 8,
    "kv_lora_rank q_lora_rank o_lora_rank swa_kv_lora_rank swa_q_lora_rank": 32,
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 128,
    "sliding_window window_size attention_window_size attention_chunk_size sliding_window_size": 6,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts num_experts_per_token": 2,
    "n_group num_expert_group zero_expert_num": 2,
    "topk_group first_k_dense_replace num_dense_layers": 1,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size hidden_size_per_layer_input": 32,
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim mamba_d_head mamba_head_dim": 16,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": 4,
    "index_n_heads": 32,  # With few heads, many keys tie at a score of 0, and any of them may be chosen.
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size index_topk laurel_rank adapter_rank": 8,
    "n_groups mamba_n_groups mamba_ngroups": 1,
    "num_kv_shared_layers num_nextn_predict_layers num_mtp_layers": 0,
}
_SIZE_OF = {name: size for names, size in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
# What the rules above get wrong.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
_ZAMBA = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "attention_head_dim": 32,
    "attention_hidden_size": 128,
}
_OVERRIDES = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), {"head_dim": 16}),  # noqa: RUF024
    **dict.fromkeys(("bailing_hybrid", "granitemoehybrid", "kimi_linear"), _HYBRID),
    **dict.fromkeys(("deepseek_v2", "dots1"), _ROUTED),
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "attention_head_size": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"n_mamba_heads": 2, "mamba_dt_rank": 8, "num_key_value_heads": 4},
    "zamba2": _ZAMBA | {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(kind, **changes):
    default = kind()
    accepted = inspect.signature(kind.__init__).parameters
    fields = {}
    for name, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = tiny_config(type(value))
        elif name in _SIZE_OF and type(value) is int and name in accepted:
            fields[name] = _SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = _TOKENS.get(name, VOCABULARY - 1 - len(fields))
    if "kv_lora_rank" in fields:
        fields |= {name: size for name, size in _LATENT.items() if name in fields}
    fields |= {name: True for name in ("is_decoder", "use_cache") if name in accepted}
    return kind(**fields | _OVERRIDES.get(kind.model_type, {}) | changes)


def tiny_model(name, **options):
    """Raises where Transformers cannot build it so."""
    config = tiny_config(CONFIG_MAPPING[CAUSAL_LMS[name]])
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{name} still has {size} parameters")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    # As initialised, attention is nearly uniform and biases are zero, which would hide most faults.
    for key, parameter in model.named_parameters():
        if parameter.dim() >= 2 and parameter.is_floating_point():
            # Q8_0 holds these values exactly, along whichever axis its blocks run.
            exponent = round(math.log2(127 * parameter.shape[-1] ** 0.5)) + ("conv" in key)
            parameter.data.normal_().sign_().mul_(127 * 2.0**-exponent)
        elif parameter.is_floating_point():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()
