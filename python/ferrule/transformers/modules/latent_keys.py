"""Which cached tokens the queries of a latent attention see, in the terms of the ops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.ops.mla import mla_plan


@dataclass
class SeenKeys:
    """For a cache `[sequences, capacity, width]`. With a mask each token is a page, and the table skips the hidden."""

    table: Tensor
    lengths: Tensor
    mask: Tensor | None
    _plan: Tensor | None = None
    _packed: Tensor | None = None

    @classmethod
    def of_all(cls, lengths: Tensor) -> "SeenKeys":
        return cls(torch.arange(len(lengths), device=lengths.device)[:, None], lengths, None)

    @classmethod
    def of_mask(cls, mask: Tensor, lengths: Tensor) -> "SeenKeys":
        sequences, capacity = mask.shape
        firsts = torch.arange(sequences, device=mask.device)[:, None] * capacity
        return cls(firsts + mask.logical_not().byte().argsort(stable=True), lengths, mask)

    def pages(self, rows: Tensor) -> Tensor:
        return rows if self.mask is None else rows.flatten(0, 1)[:, None]

    def plan(self) -> Tensor:
        if self._plan is None:
            self._plan = mla_plan(self.lengths)
        return self._plan

    def packed(self, rows: Tensor) -> Tensor:
        """The seen rows, end to end."""
        if self.mask is None:
            return rows.flatten(0, 1)
        if self._packed is None:
            self._packed = self.mask.flatten().nonzero()[:, 0]
        return rows.flatten(0, 1)[self._packed]


def keys_of_mask(mask: Tensor) -> SeenKeys | None:
    """None unless the mask `[sequences, queries, keys]` is causal over the keys that its last query sees."""
    last = mask[:, -1]
    lengths = last.sum(-1)
    if mask.shape[1] > 1:
        counts = lengths[:, None, None] - torch.arange(mask.shape[1] - 1, -1, -1, device=mask.device)[:, None]
        if not torch.equal(mask, last[:, None] & (last.cumsum(-1)[:, None] <= counts)):
            return None
    return SeenKeys.of_mask(last, lengths)
