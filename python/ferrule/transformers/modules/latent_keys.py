"""Which cached tokens the queries of a latent attention see, in the terms of the ops."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferrule.ops.mla import mla_plan
from ferrule.runtime.backends import is_recording
from ferrule.transformers.attention.attend import is_plain_matrix
from ferrule.transformers.attention.masks import Causal, causal_of


@dataclass
class SeenKeys:
    """For a cache `[sequences, capacity, width]`. With a mask each token is a page, and the table skips the hidden."""

    table: Tensor
    lengths: Tensor
    mask: Tensor | None
    angles: tuple[Any, tuple[Tensor, Tensor]] | None = None
    """The rotary embedding of the pass, as the model gives it and as cos and sin."""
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


def _of_padding(mask: Tensor, queries: int) -> SeenKeys | None:
    """None if a query that is padding follows a token that is not, since the ops see no such gap."""
    counts = mask.cumsum(-1)
    lengths = counts[:, -1]
    if queries > 1:
        expected = (lengths[:, None] - torch.arange(queries - 1, -1, -1, device=mask.device)).clamp(min=0)
        if not torch.equal(counts[:, -queries:], expected):
            return None
    return SeenKeys.of_mask(mask, lengths)


def _of_causal(causal: Causal, sequences: int) -> SeenKeys | None:
    if causal.window is not None:
        return None
    mask, lengths = causal.key_mask, causal.lengths
    if mask is None:
        return SeenKeys.of_all(
            torch.full([sequences], causal.keys, device=causal.device) if lengths is None else lengths
        )
    if lengths is None:
        return _of_padding(mask, causal.queries)
    return SeenKeys.of_mask(mask, pad(mask.cumsum(-1), (1, 0)).gather(1, lengths[:, None])[:, 0])


def keys_under(mask: Tensor, sequences: int, queries: int) -> SeenKeys | None:
    """None for a mask that the ops cannot express. The layers of one pass share what may wait for the device."""
    if (causal := causal_of(mask)) is None:
        is_step = is_plain_matrix(mask) and queries == 1 and not is_recording()
        return _of_padding(mask[:, 0, 0].expand(sequences, -1), 1) if is_step else None
    if SeenKeys not in causal.derived:
        causal.derived[SeenKeys] = _of_causal(causal, sequences)
    return causal.derived[SeenKeys]
