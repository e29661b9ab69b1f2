"""Rules for models whose layers are of several kinds."""

from ferrule.gguf.architectures.architecture import Rule
from ferrule.gguf.architectures.settings import Config, Keys, Settings

PATTERN = "attention.sliding_window_pattern"
KEY_HEADS = "attention.head_count_kv"


def all_but_every(period: int, layers: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(layers)]


def kinds_of(flags: list[bool], kind: str) -> list[str]:
    return [kind if each else "full_attention" for each in flags]


def sliding_layers(period: int, *, full_first: bool = False) -> Rule:
    """Unless the file says otherwise, the last or the first of each `period` layers has no window."""

    def pattern(step: int, layers: int) -> list[bool]:
        return [index % step != 0 for index in range(layers)] if full_first else all_but_every(step, layers)

    def read(settings: Settings, config: Config) -> Config:
        layers, window = config["num_hidden_layers"], config["sliding_window"]
        if isinstance(settings.get(PATTERN), list):
            slides = settings.flags(PATTERN, layers)
        else:
            slides = pattern(settings.count(PATTERN, period), layers)
        return {
            "layer_types": kinds_of([bool(window) and each for each in slides], "sliding_attention"),
            "sliding_window": window or config["max_position_embeddings"],
        }

    def write(config: Config) -> Keys:
        slides = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
        # Older releases of llama.cpp take only a period.
        is_usual = slides == pattern(period, len(slides))
        return {} if is_usual else {PATTERN: slides}

    return Rule(read, write)


def recurrent_layers(kind: str, field: str = "layer_types") -> Rule:
    """They have no heads of keys."""

    def read(settings: Settings, config: Config) -> Config:
        heads = settings.counts(KEY_HEADS, config["num_hidden_layers"], config["num_attention_heads"])
        return {field: kinds_of([each == 0 for each in heads], kind)}

    def write(config: Config) -> Keys:
        return {KEY_HEADS: [config["num_key_value_heads"] * (each == "full_attention") for each in config[field]]}

    return Rule(read, write)


def _read_dense_layers(settings: Settings, config: Config) -> Config:
    blocks = range(config["num_hidden_layers"])
    has_experts = (settings.has_tensor(f"blk.{index}.ffn_gate_inp.weight") for index in blocks)
    kinds = ["sparse" if each else "dense" for each in has_experts]
    settings.skip_if("leading_dense_block_count", kinds.count("dense"))
    return {"mlp_layer_types": kinds}


MLP_KINDS = Rule(
    _read_dense_layers, lambda config: {"leading_dense_block_count": config["mlp_layer_types"].count("dense")}
)
