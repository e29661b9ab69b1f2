"""How the models of one Transformers class are stored in GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ferrule.gguf.architectures.layouts import Layout
from ferrule.gguf.architectures.settings import Config, Keys, Settings

RMS_EPSILON = "attention.layer_norm_rms_epsilon"
LAYER_NORM_EPSILON = "attention.layer_norm_epsilon"


@dataclass(frozen=True)
class Rule:
    """Config fields that are not simply the value of one key."""

    read: Callable[[Settings, Config], Config]
    """It is given the fields that were read before it."""
    write: Callable[[Config], Keys] = lambda _: {}


@dataclass(frozen=True)
class Architecture:
    """What differs from the tables that all share: those of keys.py and names.py, and the layouts by name."""

    name: str
    """The file's `general.architecture`."""
    model_types: tuple[str, ...]
    """The first is the one that a file becomes. The others are written as the same."""
    rules: tuple[Rule, ...] = ()
    fixed: Config = field(default_factory=dict)
    """The fields that llama.cpp takes for granted, and reads from no key."""
    defaults: Keys = field(default_factory=dict)
    """For keys that a file may leave out."""
    constants: Keys = field(default_factory=dict)
    """Keys that are always written, and for which the class can follow no other value."""
    redundant: tuple[str, ...] = ()
    """Keys that a file may have, but that say nothing new."""
    epsilon: str = RMS_EPSILON
    claims: Callable[[Settings], bool] = lambda _: True
    """Several model types may share a name."""
    names: Mapping[str, str] = field(default_factory=dict)
    """From a pattern for a module's path within a layer to GGUF's name, where the `gguf` package has none. A tensor's
    own key gives its whole name."""
    names_like: str | None = None
    """The architecture whose names it has, if the `gguf` package does not know it."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """By GGUF's names within a block, such as "attn_q"."""
    spare: Callable[[Config], dict[str, str]] = lambda _: {}
    """Tensors that a file may have, though nothing uses them. Each names one of its shape."""
    offsets_norms: bool = False
    """Its norms scale by `1 + weight`, and the file holds the sum."""

    def but(self, name: str, *model_types: str, **changes: Any) -> "Architecture":
        """A relative. Rules and tables are added to this one's."""
        for key, value in changes.items():
            if isinstance(value, dict | tuple):
                own = getattr(self, key)
                changes[key] = own | value if isinstance(value, dict) else own + value
        return replace(self, name=name, model_types=model_types, **changes)
