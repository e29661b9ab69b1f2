"""GGUF's name for a tensor of a Transformers model, from the tables of the `gguf` package."""

import functools
import re
from dataclasses import dataclass

from ferrule.gguf.architectures.architecture import Architecture

# The package has the names in checkpoints. Transformers gives these tensors others when it loads them.
_RENAMED = {
    r"(?:.*\.)?experts\.(gate|up|down)_proj": r"ffn_\1_exps",
    r".*\.(e_score_correction_bias|expert_bias)": "exp_probs_b.bias",
    r".*\.dt_bias": "ssm_dt.bias",
    r".*\.sinks": "attn_sinks.weight",
}
_LAYER = re.compile(r"(.*?(?:layers|\bh|blocks))\.(\d+)\.(.*)")
_INDEX = re.compile(r"(.*)\[(\d+)\]")


@dataclass(frozen=True)
class Name:
    block: str
    """Such as "blk.3.", or empty."""
    kind: str
    """Such as "attn_q"."""
    suffix: str
    index: int | None = None
    """Where the file stacks several of the model's tensors."""

    def of(self, kind: str) -> str:
        """A kind that is a whole name takes no suffix."""
        return self.block + kind + self.suffix * (".weight" not in kind)


@functools.cache
def _table(architecture: str) -> dict[str, str]:
    """For the first block."""
    import gguf  # It takes a tenth of a second, and the ops do not need it.

    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    return {key: name for key, (_, name) in gguf.get_tensor_name_map(known[architecture], 1).mapping.items()}


def _look_up(architecture: Architecture, stem: str, path: str) -> str | None:
    for pattern, name in (*architecture.names.items(), *_RENAMED.items()):
        if found := re.fullmatch(pattern, path):
            return found.expand(name)
    table, key = _table(architecture.names_like or architecture.name), stem + path
    inner = key.partition(".")[2]
    found_name = next((table[each] for each in (key, inner, f"backbone.{inner}") if each in table), None)
    return found_name and re.sub(r"^(v\.)?blk\.0\.", "", found_name)


def name_of(architecture: Architecture, key: str) -> Name | None:
    """None if GGUF has no place for the tensor."""
    key = key.replace(".language_model.", ".").replace("model.visual.", "visual.")
    stem, block = "", ""
    if layer := _LAYER.fullmatch(key):
        stem, block, key = f"{layer[1]}.0.", f"{'v.' * (architecture.name == 'clip')}blk.{layer[2]}.", layer[3]
    path = key if key in architecture.names else re.sub(r"\.(weight|bias)$", "", key)
    if (name := _look_up(architecture, stem, path)) is None:
        return None
    stacked = _INDEX.fullmatch(name)
    name = (stacked[1] if stacked else name) + key[len(path) :]
    kind = re.sub(r"\.(weight|bias|scale)$", "", name)
    return Name(block, kind, name[len(kind) :], int(stacked[2]) if stacked else None)
