"""The names, config fields and shapes that most decoders share."""

from ferrule.gguf.architectures.architecture import Config, Shapes
from ferrule.gguf.architectures.rope import rope_parameters
from ferrule.gguf.architectures.settings import Settings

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


def _feed_forward_length(settings: Settings) -> int:
    """A file may leave it out if all its layers have experts."""
    return settings.count("feed_forward_length", settings.get("expert_feed_forward_length"))


def common_config(settings: Settings) -> Config:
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


def decoder_config(settings: Settings, rotates_whole_heads: bool = True) -> Config:
    """The fields that every Llama-like config has."""
    config = common_config(settings)
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    key_heads = settings.count("attention.head_count_kv", heads)
    if heads % key_heads != 0:
        raise settings.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
    head_size = settings.count("attention.key_length", hidden_size // heads)
    if rotates_whole_heads and settings.count("rope.dimension_count", head_size) != head_size:
        raise settings.refusal("rope.dimension_count", f"the head size, {head_size}")
    if rotates_whole_heads:
        config["rope_parameters"] = rope_parameters(settings, head_size)
    has_bias = any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in settings.file.tensors)
    return config | {"num_key_value_heads": key_heads, "head_dim": head_size, "attention_bias": has_bias}


def experts_config(settings: Settings) -> tuple[int, Config]:
    """The number of experts, whose field has several names, and the other fields."""
    experts, chosen = settings.count("expert_count"), settings.count("expert_used_count")
    if chosen > experts:
        raise settings.refusal("expert_used_count", f"at most the {experts} experts")
    width = settings.count("expert_feed_forward_length", _feed_forward_length(settings) // chosen)
    return experts, {"num_experts_per_tok": chosen, "moe_intermediate_size": width}


def model_shapes(config: Config) -> Shapes:
    """The tensors outside the blocks."""
    matrix = config["vocab_size"], config["hidden_size"]
    head: Shapes = {} if config["tie_word_embeddings"] else {"output.weight": matrix}
    return {"token_embd.weight": matrix} | norm_shapes(config, "output_norm") | head


def linear_shapes(name: str, rows: int, columns: int, bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (rows, columns)}
    return weight | {f"{name}.bias": (rows,)} if bias else weight


def norm_shapes(config: Config, *names: str) -> Shapes:
    return {f"{name}.weight": (config["hidden_size"],) for name in names}


def head_norm_shapes(config: Config) -> Shapes:
    return {f"attn_{part}_norm.weight": (config["head_dim"],) for part in "qk"}


def attention_shapes(config: Config, *, is_gated: bool = False, only_qkv_bias: bool = False) -> Shapes:
    """A gate has its rows in the matrix of the queries."""
    hidden, bias = config["hidden_size"], only_qkv_bias or config["attention_bias"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    return (
        linear_shapes("attn_q", 2 * queries if is_gated else queries, hidden, bias)
        | linear_shapes("attn_k", keys, hidden, bias)
        | linear_shapes("attn_v", keys, hidden, bias)
        | linear_shapes("attn_output", hidden, queries, bias and not only_qkv_bias)
    )


def mlp_shapes(config: Config, width: int | None = None, suffix: str = "") -> Shapes:
    hidden, inner, bias = config["hidden_size"], width or config["intermediate_size"], config.get("mlp_bias", False)
    return (
        linear_shapes(f"ffn_gate{suffix}", inner, hidden, bias)
        | linear_shapes(f"ffn_up{suffix}", inner, hidden, bias)
        | linear_shapes(f"ffn_down{suffix}", hidden, inner, bias)
    )


def experts_shapes(config: Config, experts: int) -> Shapes:
    """The routed experts and their router."""
    one = mlp_shapes(config, config["moe_intermediate_size"], "_exps")
    stacked: Shapes = {name: (experts, *shape) for name, shape in one.items()}
    return stacked | linear_shapes("ffn_gate_inp", experts, config["hidden_size"])
