"""Where, and in what types, a model is loaded."""

from dataclasses import dataclass

import torch

from ferrule.transformers.quantize.mixes import Mix


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    quantize: Mix | None
    cpu_experts: int | None = None
    """The layers whose experts stay on the CPU. By default, as few as the device's free memory allows."""
