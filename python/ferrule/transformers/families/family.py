"""What Ferrule needs to know of a family of models, and what most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ferrule.gguf.reader import GgufTensor
from ferrule.transformers.rope_settings import rope_parameters
from ferrule.transformers.settings import Settings

MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
MOE_MODULES = (
    LAYER_MODULES
    | {"ffn_gate_inp": "mlp.gate"}
    | {f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")}
)


@dataclass(frozen=True)
class GgufForm:
    """How a family's models are stored in GGUF files."""

    architecture: str
    config: Callable[[Settings], dict[str, Any]]
    layer_modules: Mapping[str, str] = field(default_factory=lambda: LAYER_MODULES)
    """From GGUF's names within a block to the modules of a layer."""
    layer_tensors: Mapping[str, str] = field(default_factory=dict)
    """Likewise for tensors that are no module's weight or bias."""
    claims: Callable[[Settings], bool] = lambda _: True
    """Families may share an architecture."""
    rearrange: Callable[[Mapping[str, GgufTensor]], dict[str, GgufTensor]] = dict
    """From the file's tensors to those that the model has."""
    reorder: Callable[[GgufTensor, Any], Tensor] = lambda tensor, _: tensor.read()
    """A tensor's data in the order that a model of this config wants. Only one such copy is in memory at a time."""
    finish: Callable[[Mapping[str, GgufTensor], Any], None] = lambda *_: None
    """Changes the model once it has the weights of these tensors."""


@dataclass(frozen=True)
class Family:
    package: str
    """Its folder in `transformers.models`."""
    model_types: tuple[str, ...]
    """The first is the one that a GGUF file becomes."""
    class_prefix: str
    """What the names of its `RMSNorm`, `RMSNormGated` and `DecoderLayer` classes start with."""
    norm_offset: float = 0.0
    """The `weight_offset` of its norms, but for the gated ones. A GGUF file's norm weights include it already."""
    norms_branches: bool = False
    """The attention's and the MLP's results are normalised before they join the residual."""
    embedding_classes: tuple[str, ...] = ()
    gguf: GgufForm | None = None
    is_latent: bool = False
    is_hybrid: bool = False
    """Most layers are Gated DeltaNet. The others' attention has a gate, and so has a shared expert."""
    turns_adjacent_pairs: bool = False
    attention_arguments: tuple[str, ...] = ("position_embeddings", "attention_mask", "cache")
    caps_scores: bool = False
    norms_heads_first: bool = False
    """Its norms of q and k see `[B, heads, S, D]`."""
    turns_by_layer_type: bool = False
    """Each type of layer has rotary frequencies of its own."""
    turns_by_axes: bool = False
    """A token has a position in time, height and width."""

    @property
    def modeling_module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"


def _feed_forward_length(settings: Settings) -> int:
    """A file may leave it out if all its layers have experts."""
    return settings.count("feed_forward_length", settings.get("expert_feed_forward_length"))


def common_config(settings: Settings) -> dict[str, Any]:
    embedding = settings.file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise ValueError("it has no matrix token_embd.weight, so it holds no whole model")
    layers = settings.count("block_count")
    if layers > len(settings.file.tensors):
        raise settings.refusal("block_count", f"at most its {len(settings.file.tensors)} tensors")
    drafts = settings.count("nextn_predict_layers", 0, least=0)
    if drafts >= layers:
        raise settings.refusal("nextn_predict_layers", f"below the {layers} blocks")
    # The tensors' shapes say these.
    settings.skip("vocab_size", "attention.value_length", "tensor_data_layout")
    settings.skip(*(name for name in ("expert_count", "expert_used_count") if not settings.get(name)))
    return ({} if settings.flag("attention.causal", True) else {"is_causal": False}) | {
        "vocab_size": embedding.shape[0],
        "hidden_size": settings.count("embedding_length"),
        "intermediate_size": _feed_forward_length(settings),
        "num_hidden_layers": layers - drafts,
        "num_attention_heads": settings.count("attention.head_count"),
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not settings.has_tensor("output.weight"),
    }


def decoder_config(settings: Settings, turns_whole_heads: bool = True) -> dict[str, Any]:
    """The fields that every Llama-like config has."""
    config = common_config(settings)
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    key_heads = settings.count("attention.head_count_kv", heads)
    if heads % key_heads != 0:
        raise settings.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
    head_size = settings.count("attention.key_length", hidden_size // heads)
    if turns_whole_heads and settings.count("rope.dimension_count", head_size) != head_size:
        raise settings.refusal("rope.dimension_count", f"the head size, {head_size}")
    if turns_whole_heads:
        config["rope_parameters"] = rope_parameters(settings, head_size)
    has_bias = any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in settings.file.tensors)
    return config | {"num_key_value_heads": key_heads, "head_dim": head_size, "attention_bias": has_bias}


def experts_config(settings: Settings) -> tuple[int, dict[str, Any]]:
    """The number of experts, whose field has several names, and the other fields."""
    experts, chosen = settings.count("expert_count"), settings.count("expert_used_count")
    if chosen > experts:
        raise settings.refusal("expert_used_count", f"at most the {experts} experts")
    width = settings.count("expert_feed_forward_length", _feed_forward_length(settings) // chosen)
    return experts, {"num_experts_per_tok": chosen, "moe_intermediate_size": width}
