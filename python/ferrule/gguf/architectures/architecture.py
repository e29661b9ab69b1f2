"""How the models of one Transformers class are stored in GGUF files."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.reader import GgufTensor

Config = dict[str, Any]
"""The fields of a Transformers config."""
Shapes = dict[str, tuple[int, ...]]
"""By GGUF's names within a block, such as "attn_q.weight". A file may leave out a module's bias."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """The file's `general.architecture`."""
    model_types: tuple[str, ...]
    """The first is the one that a file becomes. The others have it as their text model."""
    config: Callable[[Settings], Config]
    layer_shapes: Callable[[Config, int], Shapes]
    """The tensors of the layer with that index."""
    layer_modules: Mapping[str, str]
    """From GGUF's names within a block to the modules of a layer."""
    layer_tensors: Mapping[str, str] = field(default_factory=dict)
    """Likewise for tensors that are no module's weight or bias."""
    claims: Callable[[Settings], bool] = lambda _: True
    """Several model types may share a name."""
    offset_norms: Collection[str] = ()
    """The norms that scale by `1 + weight`, by GGUF's names. The file holds the sum."""
    rearrange: Callable[[Mapping[str, GgufTensor]], dict[str, GgufTensor]] = dict
    """From the file's tensors to those that the model has."""
    reorder: Callable[[GgufTensor, Config], Tensor] = lambda tensor, _: tensor.read()
    """A tensor's data in the checkpoint's order. Only one such copy is in memory at a time."""
    tiling: Callable[[GgufTensor, Config], tuple[int, int] | None] = lambda *_: None
    """For a matrix whose blocks keep `reorder` from moving its columns. See `CheckpointTensor.tiling`."""
