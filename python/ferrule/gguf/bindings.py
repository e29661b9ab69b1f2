"""Where each tensor of a model is in a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.gguf.architectures.architecture import Architecture
from ferrule.gguf.architectures.layouts import OFFSET, USUAL, Layout
from ferrule.gguf.architectures.names import Name, name_of
from ferrule.gguf.architectures.settings import Config


@dataclass(frozen=True)
class Binding:
    shape: torch.Size
    """The model's."""
    name: Name
    layout: Layout
    config: Config

    def stored(self, values: Tensor) -> dict[str, Tensor]:
        """The file's tensors for the model's."""
        return {
            self.name.of(kind): each for kind, each in self.layout.apply(values, self.name.kind, self.config).items()
        }

    def stored_shapes(self) -> dict[str, torch.Size]:
        # Only the last two steps change the shape, and some others are slow on the meta device.
        layout = Layout(shape=self.layout.shape, cut=self.layout.cut)
        parts = layout.apply(torch.empty(self.shape, device="meta"), self.name.kind, self.config)
        return {self.name.of(kind): each.shape for kind, each in parts.items()}


def _layout_of(architecture: Architecture, name: Name) -> Layout:
    if architecture.offsets_norms and name.kind.endswith("norm") and name.kind != "ssm_norm":
        return OFFSET if name.suffix == ".weight" else Layout()
    layouts = USUAL | dict(architecture.layouts)
    return layouts.get(name.kind + name.suffix) or layouts.get(name.kind, Layout())


def bind(architecture: Architecture, config: Config, shapes: Mapping[str, torch.Size]) -> dict[str, Binding]:
    """By the keys of `shapes`, where matrices are `[out, in]`, and a layer's experts a stack for each projection."""
    bindings = {}
    for key, shape in shapes.items():
        if (name := name_of(architecture, key)) is None:
            raise ValueError(f"a {architecture.name} file has no place for the tensor {key}")
        bindings[key] = Binding(shape, name, _layout_of(architecture, name), config)
    return bindings
