"""The dense decoders with LayerNorm."""

from ferrule.gguf.architectures.architecture import LAYER_NORM_EPSILON, Architecture, Rule
from ferrule.gguf.architectures.layers import KEY_HEADS, sliding_layers
from ferrule.gguf.architectures.layouts import PAIRED, QKV_BY_KEY_HEAD
from ferrule.gguf.architectures.llama import NO_WINDOW
from ferrule.gguf.architectures.rope import PARTIAL_ROPE, ROPE
from ferrule.gguf.architectures.settings import Config, Keys, Settings


def _read_falcon(settings: Settings, config: Config) -> Config:
    has_two_norms = settings.has_tensor("blk.0.attn_norm_2.weight")
    is_new = has_two_norms or config["num_key_value_heads"] > 1
    return {"new_decoder_architecture": is_new, "num_ln_in_parallel_attn": 1 + has_two_norms if is_new else None}


def _write_falcon(config: Config) -> Keys:
    return {KEY_HEADS: config["num_key_value_heads"] if config["new_decoder_architecture"] else 1}


def _read_olmo(settings: Settings, config: Config) -> Config:
    """Its class has no field for the epsilon."""
    if abs(settings.number(LAYER_NORM_EPSILON) - 1e-5) > 1e-9:
        raise settings.refusal(LAYER_NORM_EPSILON, "1e-05")
    return {}


FIXED_EPSILON = Rule(_read_olmo, lambda _: {LAYER_NORM_EPSILON: 1e-5})
_GPT2 = Architecture("gpt2", ("gpt2",), epsilon=LAYER_NORM_EPSILON)
_ROTATED = _GPT2.but("", rules=(ROPE,))
_PARTLY_ROTATED = _GPT2.but("", rules=(PARTIAL_ROPE,))

ARCHITECTURES = (
    _GPT2,
    _GPT2.but(
        "starcoder",
        "gpt_bigcode",
        rules=(Rule(lambda _, config: {"multi_query": True}, lambda _: {KEY_HEADS: 1}),),
        constants={KEY_HEADS: 1},
    ),
    _GPT2.but("bloom", "bloom", layouts=QKV_BY_KEY_HEAD),
    _PARTLY_ROTATED.but("gptneox", "gpt_neox", layouts=QKV_BY_KEY_HEAD, names={"lm_head": "output"}),
    _PARTLY_ROTATED.but("phi2", "phi"),
    _PARTLY_ROTATED.but(
        "stablelm",
        "stablelm",
        names={r"self_attn\.([qk])_layernorm\.norms\.(\d+)": r"attn_\1_norm[\2]"},
        defaults={"use_parallel_residual": False},
    ),
    _ROTATED.but("starcoder2", "starcoder2", fixed=NO_WINDOW),
    _ROTATED.but("falcon", "falcon", rules=(Rule(_read_falcon, _write_falcon),), layouts=QKV_BY_KEY_HEAD),
    _ROTATED.but("command-r", "cohere"),
    _ROTATED.but("cohere2", "cohere2", rules=(sliding_layers(4),)),
    _ROTATED.but("olmo", "olmo", rules=(FIXED_EPSILON,), layouts=PAIRED),
    _ROTATED.but("jais2", "jais2"),
)
