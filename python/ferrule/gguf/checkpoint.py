"""A GGUF file as the Transformers checkpoint that it was converted from: a config, and tensors by name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.gguf.architectures import architecture_of
from ferrule.gguf.architectures.architecture import Architecture, Config
from ferrule.gguf.architectures.decoder import MODEL_MODULES, model_shapes
from ferrule.gguf.architectures.rope import ROPE_DIVISORS
from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.merged import split_merged
from ferrule.gguf.reader import GgufFile, GgufTensor
from ferrule.ops.quant import dequantize
from ferrule.runtime.quant_type import QuantType

_MTP_MODULES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head_norm": "model.norm"}


class CheckpointTensor:
    """A tensor of the file, whose conventions are undone when it is read."""

    def __init__(self, stored: GgufTensor, architecture: Architecture, config: Config) -> None:
        self._stored, self._architecture, self._config = stored, architecture, config
        self._is_offset = stored.name.removesuffix(".weight").rpartition(".")[2] in architecture.offset_norms
        self.shape = stored.shape
        self.nbytes = stored.data.nbytes
        self.qtype = QuantType.F32 if self._is_offset else stored.qtype
        """Of the data that `read` gives."""
        self.tiling = architecture.tiling(stored, config)
        """`(groups, size)` if the matrix's input is `[groups, members, size]`, but `read` must leave the columns as
        `[members, groups, size]`, since a block spans several members."""

    def read(self) -> Tensor:
        """Still quantised, where the file has it so."""
        return self.dequantize() if self._is_offset else self._architecture.reorder(self._stored, self._config)

    def dequantize(self) -> Tensor:
        """In fp32, and with no tiling."""
        stored = self._stored
        floats = GgufTensor(stored.name, QuantType.F32, stored.shape, dequantize(stored.read(), stored.qtype))
        values = self._architecture.reorder(floats, self._config)
        return values - 1 if self._is_offset else values


@dataclass(frozen=True, eq=False)
class Checkpoint:
    model_type: str
    config: Config
    tensors: Mapping[str, CheckpointTensor]
    """A layer's routed experts are three stacks `[E, N, K]`, such as `mlp.experts.gate_proj.weight`. A tied `lm_head`
    is absent, and so is each bias that the file leaves out."""
    unread_keys: list[str]
    """The file's hyperparameters that `config` does not reflect."""


class _Wanted(NamedTuple):
    key: str
    """Its name in the checkpoint."""
    shape: torch.Size
    is_optional: bool = False


def _wanted(architecture: Architecture, config: Config) -> Iterator[tuple[str, _Wanted]]:
    """The model's tensors, by their names in the file."""
    for name, shape in model_shapes(config).items():
        module, _, kind = name.rpartition(".")
        yield name, _Wanted(f"{MODEL_MODULES[module]}.{kind}", torch.Size(shape))
    for layer in range(config["num_hidden_layers"]):
        for name, shape in architecture.layer_shapes(config, layer).items():
            module, _, kind = name.rpartition(".")
            key = architecture.layer_tensors.get(name) or f"{architecture.layer_modules[module]}.{kind}"
            # One flag of the config gives all of a block's projections a bias.
            is_optional = key.endswith(".bias")
            yield f"blk.{layer}.{name}", _Wanted(f"model.layers.{layer}.{key}", torch.Size(shape), is_optional)


def _match(
    own: dict[str, GgufTensor], wanted: dict[str, _Wanted], architecture: Architecture, config: Config
) -> dict[str, CheckpointTensor]:
    left = split_merged(architecture.rearrange(own), {name: each.shape for name, each in wanted.items()})
    tensors = {}
    for name, (key, shape, is_optional) in wanted.items():
        if (tensor := left.pop(name, None)) is None:
            if is_optional:
                continue
            raise ValueError(f"it lacks the tensor {name}")
        if tensor.shape != shape:
            raise ValueError(f"tensor {name} must have shape {list(shape)}, got {list(tensor.shape)}")
        if not tensor.qtype.can_dequantize:
            raise ValueError(f"tensor {name} has the type {tensor.qtype.name}, for which there is no kernel")
        tensors[key] = CheckpointTensor(tensor, architecture, config)
    if left:
        raise ValueError(f"it has the tensor {next(iter(left))!r:.80}, which is no part of a {architecture.name} model")
    return tensors


def as_checkpoint(file: GgufFile) -> Checkpoint:
    """Raises `ValueError` for a bad hyperparameter, and for a tensor that is missing, left over or misshapen."""
    architecture = architecture_of(file)
    settings = Settings(file)
    architecture.claims(settings)  # The keys that chose the architecture count as read.
    config = architecture.config(settings)
    # Blocks after the model's own draft tokens for speculative decoding.
    drafts = tuple(f"blk.{i}." for i in range(config["num_hidden_layers"], settings.count("block_count")))
    own = {name: each for name, each in file.tensors.items() if name != ROPE_DIVISORS and not name.startswith(drafts)}
    tensors = _match(own, dict(_wanted(architecture, config)), architecture, config)
    return Checkpoint(architecture.model_types[0], config, tensors, settings.unread())


def mtp_checkpoint(file: GgufFile) -> Checkpoint | None:
    """The first multi-token prediction block, as a model of one layer with `enorm`, `hnorm` and `eh_proj` beside it.

    None if the file has none, or none that is whole.
    """
    architecture = architecture_of(file)
    config = architecture.config(Settings(file))
    stem, hidden = f"blk.{config['num_hidden_layers']}.", config["hidden_size"]
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "first_k_dense_replace": 0}
    config |= {name: value for name, value in one_layer.items() if name in config}
    block = {name.removeprefix(stem): each for name, each in file.tensors.items() if name.startswith(stem)}
    own = {
        f"blk.0.{name}": replace(each, name=f"blk.0.{name}")
        for name, each in block.items()
        if not name.startswith("nextn.")
    }
    wanted = {name: each for name, each in _wanted(architecture, config) if name.startswith("blk.")}
    for name, module in _MTP_MODULES.items():
        stored, is_norm = block.get(f"nextn.{name}.weight"), name.endswith("norm")
        if stored is None:
            return None
        own[name] = replace(stored, name="output_norm.weight") if is_norm else stored  # They are stored alike.
        wanted[name] = _Wanted(f"{module}.weight", torch.Size([hidden] if is_norm else [hidden, 2 * hidden]))
    try:
        return Checkpoint(architecture.model_types[0], config, _match(own, wanted, architecture, config), [])
    except ValueError:
        return None
