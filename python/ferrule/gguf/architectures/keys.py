"""Reads a config from a file's keys, and writes it as keys, by one table for all architectures.

Classes name one setting in several ways. Rules see it under its first name in the table.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from ferrule.gguf.architectures.architecture import LAYER_NORM_EPSILON, RMS_EPSILON, Architecture
from ferrule.gguf.architectures.settings import Config, Keys, Settings

_MAX_EXPERTS = 1 << 16


@dataclass(frozen=True)
class _Key:
    name: str
    fields: str
    kind: type = int
    default: Callable[[Config], Any] | Any = None
    """None if the file must have the key."""
    zero: Callable[[Config], Any] | Any = ...
    """The field's value where the key is 0, if it may be."""


def _optional(name: str, fields: str, kind: type, neutral: Any) -> _Key:
    return _Key(name, fields, kind, 0, neutral)


_KEYS = (
    _Key("context_length", "max_position_embeddings n_positions max_seq_len"),
    _Key("embedding_length", "hidden_size n_embd d_model"),
    _Key("attention.head_count", "num_attention_heads n_head n_heads"),
    _Key("attention.head_count_kv", "num_key_value_heads num_kv_heads", int, lambda c: c["num_attention_heads"]),
    _Key("attention.key_length", "head_dim", int, lambda c: c["hidden_size"] // c["num_attention_heads"]),
    _Key("epsilon", "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon", float),
    _Key("feed_forward_length", "intermediate_size n_inner ffn_hidden_size"),
    _Key("expert_count", "num_experts num_local_experts n_routed_experts moe_num_experts"),
    _Key("expert_used_count", "num_experts_per_tok top_k_experts moe_k moe_topk"),
    _Key(
        "expert_feed_forward_length",
        "moe_intermediate_size",
        default=lambda c: c.get("intermediate_size", 0) // c.get("num_experts_per_tok", 1) or None,
    ),
    _Key(
        "expert_shared_feed_forward_length",
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size",
        default=lambda c: c.get("intermediate_size"),
    ),
    _optional("expert_shared_count", "n_shared_experts num_shared_experts moe_num_shared_experts", int, 0),
    _optional("leading_dense_block_count", "first_k_dense_replace num_dense_layers moe_layer_start_index", int, 0),
    _Key("interleave_moe_layer_step", "interleave_moe_layer_step moe_layer_interval"),
    _optional("expert_weights_scale", "routed_scaling_factor route_scale router_scaling_factor", float, 1.0),
    _Key("expert_weights_norm", "norm_topk_prob", bool, False),
    _optional("expert_group_count", "n_group", int, 1),
    _optional("expert_group_used_count", "topk_group", int, lambda c: c["n_group"]),
    _optional("moe_latent_size", "moe_latent_size", int, None),
    _optional("attention.sliding_window", "sliding_window", int, None),
    _optional("attention.clamp_kqv", "clip_qkv", float, None),
    _optional("attention.scale", "attention_multiplier", float, lambda c: c["head_dim"] ** -0.5),
    _optional("attention.shared_kv_layers", "num_kv_shared_layers", int, 0),
    _Key("attention.kv_lora_rank", "kv_lora_rank"),
    _optional("attn_logit_softcapping", "attn_logit_softcapping", float, None),
    _optional("final_logit_softcapping", "final_logit_softcapping", float, None),
    _optional("logit_scale", "logit_scale logits_scaling", float, 1.0),
    _optional("embedding_scale", "embedding_multiplier", float, 1.0),
    _optional("residual_scale", "residual_multiplier", float, 1.0),
    _Key("use_parallel_residual", "use_parallel_residual", bool, True),
    _optional("embedding_length_per_layer_input", "hidden_size_per_layer_input", int, 0),
    _optional("altup.active_idx", "altup_active_idx", int, 0),
    _Key("altup.num_inputs", "altup_num_inputs", int, 4),
    _Key("ssm.conv_kernel", "conv_kernel mamba_d_conv linear_conv_kernel_dim"),
    _Key("ssm.state_size", "state_size mamba_d_state ssm_state_size linear_key_head_dim"),
    _Key("ssm.group_count", "n_groups mamba_n_groups linear_num_key_heads"),
    _Key(
        "ssm.time_step_rank",
        "num_heads mamba_n_heads mamba_num_heads linear_num_value_heads mamba_dt_rank time_step_rank",
    ),
    _Key("shortconv.l_cache", "conv_L_cache"),
)
_LAYERS = "num_hidden_layers n_layer n_layers"
_ALIASES = {names[0]: names for names in map(str.split, (_LAYERS, *(key.fields for key in _KEYS)))}
# Rules and layouts need these, even where a class derives them.
_OF_ATTENTION = {"num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"}
# The flags that are true if some block has one of these tensors.
_FLAGS = {
    "attention_bias qkv_bias use_qkv_bias bias": ("attn_q.bias", "attn_qkv.bias"),
    "attention_out_bias": ("attn_output.bias",),
    "mlp_bias": ("ffn_up.bias",),
    "use_bias": ("attn_output.bias", "ssm_in.bias"),
    "use_qk_norm qk_layernorm": ("attn_q_norm.weight",),
    "use_conv_bias mamba_conv_bias": ("ssm_conv1d.bias",),
    "mamba_proj_bias": ("ssm_in.bias",),
    "use_expert_bias": ("exp_probs_b.bias",),
}


def _keys_of(architecture: Architecture, fields: Collection[str]) -> list[_Key]:
    """Those that the class has a field for."""
    attends = not set(fields).isdisjoint(_ALIASES["num_attention_heads"])
    return [
        replace(key, name=architecture.epsilon) if key.name == "epsilon" else key
        for key in _KEYS
        if (names := key.fields.split())[0] not in architecture.fixed
        and (attends if names[0] in _OF_ATTENTION else not set(fields).isdisjoint(names))
    ]


def _read(key: _Key, settings: Settings, config: Config) -> Any:
    default = key.default(config) if callable(key.default) else key.default
    if key.name == "feed_forward_length":  # A file may leave it out if all its layers have experts.
        default = settings.get("expert_feed_forward_length")
    if key.kind is bool:
        return settings.flag(key.name, default)
    if key.kind is float:
        value = settings.number(key.name, default)
    elif isinstance(settings.get(key.name), list):  # The rules take care of the layers that differ.
        value = next(filter(None, settings.counts(key.name, config["num_hidden_layers"])), default or 1)
    else:
        value = settings.count(key.name, default, least=int(key.zero is ...))
    if value != 0 or key.zero is ...:
        return value
    return key.zero(config) if callable(key.zero) else key.zero


def _read_layers(settings: Settings) -> Config:
    embedding = settings.file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise ValueError("it has no matrix token_embd.weight, so it holds no whole model")
    blocks = settings.count("block_count")
    if blocks > len(settings.file.tensors):
        raise settings.refusal("block_count", f"at most its {len(settings.file.tensors)} tensors")
    drafts = settings.count("nextn_predict_layers", 0, least=0)
    if drafts >= blocks:
        raise settings.refusal("nextn_predict_layers", f"below the {blocks} blocks")
    return ({} if settings.flag("attention.causal", True) else {"is_causal": False}) | {
        "vocab_size": embedding.shape[0],
        "num_hidden_layers": blocks - drafts,
        "tie_word_embeddings": not settings.has_tensor("output.weight"),
    }


def _check(settings: Settings, config: Config) -> None:
    heads = config.get("num_attention_heads", 1)
    if heads % config.get("num_key_value_heads", 1) != 0:
        raise settings.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
    if not (experts := config.get("num_experts")):
        return
    chosen, groups = config.get("num_experts_per_tok", 1), config.get("n_group", 1)
    if experts > _MAX_EXPERTS:
        raise settings.refusal("expert_count", f"at most {_MAX_EXPERTS}")
    if chosen > experts:
        raise settings.refusal("expert_used_count", f"at most the {experts} experts")
    if experts % groups != 0:
        raise settings.refusal("expert_group_count", f"a divisor of the {experts} experts")
    if not chosen <= config.get("topk_group", 1) * experts // groups <= experts:
        raise settings.refusal("expert_group_used_count", f"at most {groups}, and enough for the chosen experts")


def read_config(settings: Settings, architecture: Architecture, fields: Collection[str]) -> Config:
    """For a config class with these `fields`."""
    settings.defaults = architecture.defaults | architecture.constants
    for name, value in architecture.constants.items():
        if settings.get(name) not in (value, 0 if type(value) is int else value):
            raise settings.refusal(name, repr(value))
    config = _read_layers(settings) | architecture.fixed
    for key in _keys_of(architecture, fields):
        config[key.fields.split()[0]] = _read(key, settings, config)
    for names, tensors in _FLAGS.items():
        flags = [name for name in names.split() if name in fields and name not in config]
        config |= dict.fromkeys(flags, bool(flags) and settings.has_in_a_block(*tensors))
    _check(settings, config)
    for rule in architecture.rules:
        config |= rule.read(settings, config)

    # The tensors' shapes say the first ones.
    settings.skip("vocab_size", "attention.value_length", "tensor_data_layout", "expert_shared_feed_forward_length")
    settings.skip("context_length", "feed_forward_length", "attention.head_count", *architecture.redundant)
    settings.skip(RMS_EPSILON, LAYER_NORM_EPSILON)
    for name in ("expert_count", "expert_used_count"):
        settings.skip_if(name, 0)
    return config


def for_class(config: Config, fields: Collection[str]) -> Config:
    """Under the names that the class has. Many read `head_dim` without having the field."""
    own = {usual: next(filter(fields.__contains__, names), None) for usual, names in _ALIASES.items()}
    renamed = {field: value for name, value in config.items() if (field := own.get(name, name))}
    is_unusual = (
        "head_dim" in config and config["head_dim"] * config.get("num_attention_heads", 0) != config["hidden_size"]
    )
    return renamed | ({"head_dim": config["head_dim"]} if is_unusual else {})


def with_usual_names(fields: Config) -> Config:
    """A Transformers config's fields, as rules and layouts see them."""
    found = {usual: [fields[each] for each in names if each in fields] for usual, names in _ALIASES.items()}
    config = fields | {usual: values[0] for usual, values in found.items() if values}
    if heads := config.get("num_attention_heads"):
        usual = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
        config |= {name: config.get(name) or value for name, value in usual.items()}
    return config | {"intermediate_size": config.get("intermediate_size") or 4 * config["hidden_size"]}


def write_keys(config: Config, architecture: Architecture, fields: Collection[str]) -> Keys:
    # llama.cpp wants the last two even of a model that has no use for them.
    keys: Keys = {"block_count": config["num_hidden_layers"], "vocab_size": config["vocab_size"]}
    keys |= {"context_length": 1 << 20, "feed_forward_length": config["intermediate_size"]}
    for key in _keys_of(architecture, fields):
        if (value := config.get(key.fields.split()[0])) is not None:
            keys[key.name] = key.kind(value[0] if isinstance(value, list) else value)
    keys |= {"attention.value_length": keys["attention.key_length"]} if "attention.key_length" in keys else {}
    keys |= {"attention.causal": False} if config.get("is_causal") is False else {}
    for rule in architecture.rules:
        keys |= rule.write(config)
    return {name: value for name, value in (keys | architecture.constants).items() if value is not None}
