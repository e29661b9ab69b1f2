"""PyTorch scores every key under a mask. A sliding window's goes as a batch of blocks, each with the keys it sees."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferrule.transformers.masks import learn, may_wait

_BLOCK_QUERIES = 256
_LEAST_QUERIES = 1024
_TILE_KEYS = 64  # Matrix units like whole tiles.


@dataclass
class Band:
    keys: Tensor
    """[blocks, span]: the keys of each block."""
    mask: Tensor
    """[sequences * blocks, 1, block, span]"""

    def attend(self, attention: Callable[..., Tensor], q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`q` and the result are [sequences, queries, heads, size]; the others have their heads first."""
        sequences, queries = q.shape[:2]
        if queries % _BLOCK_QUERIES:
            q = pad(q, (0, 0, 0, 0, 0, -queries % _BLOCK_QUERIES))
        keys, values = (
            each.index_select(2, self.keys.flatten()).unflatten(2, self.keys.shape).transpose(1, 2).flatten(0, 1)
            for each in (keys, values)
        )
        result = attention(q.reshape(-1, _BLOCK_QUERIES, *q.shape[2:]), keys, values, self.mask)
        return result.reshape(sequences, -1, *result.shape[2:])[:, :queries]


def _find(mask: Tensor) -> Band | None:
    queries, keys = mask.shape[1:]
    if queries % _BLOCK_QUERIES:
        mask = torch.cat([mask, mask[:, -1:].expand(-1, -queries % _BLOCK_QUERIES, -1)], 1)
    blocks = mask.unflatten(1, (-1, _BLOCK_QUERIES))
    seen = blocks.any(2).any(0).byte()
    firsts = seen.argmax(1)
    widest = int(((keys - seen.flip(1).argmax(1) - firsts) * seen.amax(1)).max())
    span = -(-max(widest, 1) // _TILE_KEYS) * _TILE_KEYS
    if 2 * span > keys:
        return None
    chosen = firsts.clamp(max=keys - span)[:, None] + torch.arange(span, device=mask.device)
    return Band(chosen, blocks.gather(3, chosen[:, None].expand(*blocks.shape[:3], -1)).flatten(0, 1)[:, None])


def band_of(mask: Tensor, q: Tensor, pass_token: Tensor) -> Band | None:
    is_long = q.shape[1] >= _LEAST_QUERIES and mask.shape[2] == q.shape[1]
    return learn(_find, mask, len(q), pass_token) if is_long and may_wait(q) else None
