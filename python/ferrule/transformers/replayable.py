"""What a stretch of replayed steps asks of a layer's attention."""

from typing import Any

import torch
from torch import Tensor, nn

from ferrule.transformers.modules.projections import Projecting


class Counters:
    """Numbers, one for each sequence, that rise by 1 with each step. One addition advances them all."""

    def __init__(self, count: int, sequences: int, device: torch.device) -> None:
        self._numbers = torch.zeros(count, sequences, dtype=torch.long, device=device)
        self._unused = iter(self._numbers)

    def new(self, first: int | Tensor, sequence_step: int = 0) -> Tensor:
        row = next(self._unused)
        return row.copy_(torch.arange(len(row), device=row.device) * sequence_step + first)

    def advance(self) -> None:
        self._numbers.add_(1)


class ReplayableAttention(Projecting):
    """In a recorded step, its `forward` gets the result of `step_cache` as the cache."""

    config: Any
    layer_idx: int
    scaling: float
    attention_dropout: float
    is_causal: bool
    o_proj: nn.Module

    def can_fuse(self) -> bool:
        return not (self.training and self.attention_dropout)

    @property
    def window(self) -> int | None:
        return self.__dict__.get("sliding_window")

    def angles_of(self, embeddings: Any) -> tuple[Tensor, Tensor]:
        """`cos` and `sin`, from the result of the model's rotary embedding."""
        return embeddings

    def new_cache(self, like: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
        """Keys and values, `[sequences, heads, capacity, size]`."""
        raise NotImplementedError

    def places(self, counters: Counters, mask: Tensor | None, filled: int, capacity: int) -> Any:
        """Where a step writes and reads, from at most two counters. Layers that hold as many tokens share it."""
        raise NotImplementedError

    def step_cache(self, keys: Tensor, values: Tensor, places: Any) -> Any:
        raise NotImplementedError
