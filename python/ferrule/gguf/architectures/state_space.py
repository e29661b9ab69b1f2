"""Models with Mamba or short convolutions in some or all layers, and Granite, whose hybrids are among them."""

from dataclasses import replace

from ferrule.gguf.architectures.architecture import LAYER_NORM_EPSILON, RMS_EPSILON, Architecture, Rule
from ferrule.gguf.architectures.layers import KEY_HEADS, PATTERN, recurrent_layers, sliding_layers
from ferrule.gguf.architectures.layouts import DECAY, PAIRED, Layout, cut_evenly
from ferrule.gguf.architectures.llama import DECODER, NO_WINDOW, PAIRING_DECODER, has_experts
from ferrule.gguf.architectures.moe import SIGMOID
from ferrule.gguf.architectures.settings import Config, Keys, Settings

_INNER = "ssm.inner_size"
_ROTATES = "rope.scaling.finetuned"  # Granite uses the key for this.
_WIDTH = "feed_forward_length"
_ROPE_PATTERN = "attention.rope_pattern"


def _share_of_inner(settings: Settings, divisor: int, what: str) -> int:
    if settings.count(_INNER) % divisor != 0:
        raise settings.refusal(_INNER, f"a multiple of {what}, {divisor}")
    return settings.count(_INNER) // divisor


def _expansion(field: str) -> Rule:
    return Rule(
        lambda settings, config: {field: _share_of_inner(settings, config["hidden_size"], "the model's width")},
        lambda config: {_INNER: int(config[field] * config["hidden_size"])},
    )


def _head_size(field: str) -> Rule:
    return Rule(
        lambda settings, config: {field: _share_of_inner(settings, config["num_heads"], "the heads")},
        lambda config: {_INNER: config[field] * config["num_heads"]},
    )


def _read_granite_hybrid(settings: Settings, config: Config) -> Config:
    """Its class calls the dense MLP a shared expert."""
    rotates = {"position_embedding_type": "rope" if settings.flag(_ROTATES, True) else "nope"}
    return rotates | ({} if has_experts(settings) else {"shared_expert_intermediate_size": config["intermediate_size"]})


def _write_granite_hybrid(config: Config) -> Keys:
    width = config["intermediate_size" if config["num_experts"] else "shared_expert_intermediate_size"]
    return {_ROTATES: config["position_embedding_type"] == "rope", _WIDTH: width}


def _read_rotations(settings: Settings, config: Config) -> Config:
    layers, base = config["num_hidden_layers"], config["rope_parameters"]["rope_theta"]
    rotates = settings.flags(_ROPE_PATTERN, layers) if settings.get(_ROPE_PATTERN) else [True] * layers
    return {"layer_rope_theta": [base * each for each in rotates]}


def _write_rotations(config: Config) -> Keys:
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    return {_ROPE_PATTERN: list(map(bool, config["layer_rope_theta"])), PATTERN: slides}


def _read_nemotron(settings: Settings, config: Config) -> Config:
    """A layer is only one of Mamba, attention and an MLP."""
    layers, mlp = config["num_hidden_layers"], "moe" if has_experts(settings) else "mlp"
    sizes = zip(settings.counts(KEY_HEADS, layers), settings.counts(_WIDTH, layers), strict=True)
    kinds = [mlp if width else "full_attention" if heads else "linear_attention" for heads, width in sizes]
    return {"layers_block_type": kinds}


def _write_nemotron(config: Config) -> Keys:
    kinds = config["layers_block_type"]
    widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
    return {
        KEY_HEADS: [config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds],
        _WIDTH: [widths.get(kind, 0) for kind in kinds],
        RMS_EPSILON: config["rms_norm_eps"],
    }


def _period_of(name: str, flags: list[bool]) -> Config:
    """Jamba's class takes a period and an offset."""
    found = [index for index, flag in enumerate(flags) if flag] or [len(flags)]
    period = found[1] - found[0] if len(found) > 1 else max(found[0] + 1, len(flags) - found[0])
    if flags != [index % period == found[0] for index in range(len(flags))]:
        raise ValueError(f"its {name} layers must come at even steps, got {found!r:.60}")
    return {f"{name}_layer_period": period, f"{name}_layer_offset": found[0]}


def _read_jamba(settings: Settings, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    routed = [settings.has_tensor(f"blk.{index}.ffn_gate_inp.weight") for index in range(layers)]
    return _period_of("attn", list(map(bool, settings.counts(KEY_HEADS, layers)))) | _period_of("expert", routed)


def _write_jamba(config: Config) -> Keys:
    attends = (
        index % config["attn_layer_period"] == config["attn_layer_offset"]
        for index in range(config["num_hidden_layers"])
    )
    return {KEY_HEADS: [config["num_key_value_heads"] * each for each in attends]}


def _write_lfm2(config: Config) -> Keys:
    width, unit = config["intermediate_size"], config["block_multiple_of"]
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (multiplier := config["block_ffn_dim_multiplier"]) is not None:
            width = -(-int(multiplier * width) // unit) * unit
    return {_WIDTH: width}


def _read_falcon_h1(settings: Settings, _: Config) -> Config:
    return {"mamba_d_ssm": settings.count(_INNER), "mamba_rms_norm": settings.has_in_a_block("ssm_norm.weight")}


def _norms_steps(settings: Settings) -> bool:
    return settings.flag("ssm.dt_b_c_rms", False)


_COLUMN = Layout(shape=lambda shape, _: [*shape, 1])
_MAMBA2_LAYOUTS = {
    "ssm_a": replace(DECAY, shape=_COLUMN.shape),
    "ssm_d": _COLUMN,
    "ssm_norm": Layout(shape=lambda _, config: [config["n_groups"], -1]),
}
_NO_ATTENTION = {"attention.head_count": 0, _WIDTH: 0}
_MAMBA = Architecture("mamba", ("mamba",), (_expansion("expand"),), constants=_NO_ATTENTION)
_NO_EXPERTS = {"num_experts": 0, "num_experts_per_tok": 0}
_GRANITE = PAIRING_DECODER.but("granite", "granite", constants={_ROTATES: True})
_SHARED_MLP = {r"shared_mlp\.input_linear": "ffn_gate_up_shexp", r"shared_mlp\.output_linear": "ffn_down_shexp"}
_ROUTER = {r"block_sparse_moe\.router": "ffn_gate_inp"}
_GRANITE_SWA = _GRANITE.but("", rules=(sliding_layers(4, full_first=True), Rule(_read_rotations, _write_rotations)))
_GRANITE_HYBRID = PAIRING_DECODER.but(
    "granitehybrid",
    "granitemoehybrid",
    rules=(
        recurrent_layers("linear_attention"),
        _expansion("mamba_expand"),
        _head_size("mamba_d_head"),
        Rule(_read_granite_hybrid, _write_granite_hybrid),
    ),
    layouts=_MAMBA2_LAYOUTS
    | {
        "ffn_gate_up_shexp": cut_evenly("ffn_gate_shexp", "ffn_up_shexp"),
        "ffn_gate_up": cut_evenly("ffn_gate", "ffn_up"),
    },
    names=_ROUTER,
)
_NEMOTRON = Architecture(
    "nemotron_h",
    ("nemotron_h",),
    (_head_size("mamba_head_dim"), Rule(_read_nemotron, _write_nemotron)),
    fixed=NO_WINDOW,
    redundant=("rope.dimension_count", "rope.freq_base", _ROTATES),
    epsilon=LAYER_NORM_EPSILON,
    layouts=PAIRED | _MAMBA2_LAYOUTS,
    names={r"model\.norm_f": "output_norm", r"model\.embeddings": "token_embd", "norm": "attn_norm"},
)
# A file has Falcon H1's multipliers within its weights, so the class's defaults of 1 hold.
_FALCON_H1 = DECODER.but(
    "falcon-h1",
    "falcon_h1",
    rules=(_head_size("mamba_d_head"), Rule(_read_falcon_h1)),
    fixed={"mamba_norm_before_gate": False},
    layouts=_MAMBA2_LAYOUTS,
    names={"pre_ff_layernorm.weight": "ffn_norm"},
)
_LFM2 = DECODER.but("", rules=(recurrent_layers("conv"),))
_SHARED = "expert_shared_feed_forward_length"

ARCHITECTURES = (
    _MAMBA.but("mamba", "mamba", claims=lambda settings: not _norms_steps(settings)),
    _MAMBA.but("mamba", "falcon_mamba", constants={"ssm.dt_b_c_rms": True}),
    _MAMBA.but("mamba2", "mamba2", rules=(_head_size("head_dim"),), layouts=_MAMBA2_LAYOUTS),
    Architecture(
        "jamba",
        ("jamba",),
        (_expansion("mamba_expand"), Rule(_read_jamba, _write_jamba)),
        redundant=("rope.freq_base",),
    ),
    _GRANITE,
    _GRANITE.but("granitemoe", "granitemoe", names=_ROUTER, claims=lambda settings: not settings.get(_SHARED)),
    _GRANITE.but(
        "granitemoe",
        "granitemoeshared",
        names=_ROUTER | _SHARED_MLP,
        layouts={"ffn_gate_up_shexp": _GRANITE_HYBRID.layouts["ffn_gate_up_shexp"]},
    ),
    _GRANITE_SWA.but("granite_swa", "granite_swa", names_like="granite", claims=lambda each: not has_experts(each)),
    _GRANITE_SWA.but(
        "granite_swa",
        "granitemoe_swa",
        names_like="granitemoe",
        names=_ROUTER | _SHARED_MLP | {r"shared_mlp\.input_linear": "ffn_up_shexp"},
    ),
    _GRANITE_HYBRID.but("granitehybrid", "granitemoehybrid", names=_SHARED_MLP, claims=has_experts),
    _GRANITE_HYBRID.but(
        "granitehybrid",
        "granitemoehybrid",
        fixed=_NO_EXPERTS,
        names={path: name.removesuffix("_shexp") for path, name in _SHARED_MLP.items()},
    ),
    _NEMOTRON.but(
        "nemotron_h",
        "nemotron_h",
        fixed=dict.fromkeys(
            (
                "num_experts",
                "num_experts_per_tok",
                "n_group",
                "topk_group",
                "moe_intermediate_size",
                "shared_expert_intermediate_size",
            ),
            1,
        ),
    ),
    _NEMOTRON.but("nemotron_h_moe", "nemotron_h"),
    _FALCON_H1,
    _LFM2.but("lfm2", "lfm2", rules=(Rule(lambda *_: {"block_auto_adjust_ff_dim": False}, _write_lfm2),)),
    _LFM2.but("lfm2moe", "lfm2_moe", constants=SIGMOID, fixed={"norm_topk_prob": True}),
)
