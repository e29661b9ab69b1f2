"""What is learnt from a mask may wait for the device, so the layers of one pass share it."""

from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Finding = TypeVar("Finding")

_known = WeakIdKeyDictionary()


def is_plain(mask: Any) -> TypeGuard[Tensor]:
    """Of bools, and the same for all heads."""
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1


def may_wait(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def learn(find: Callable[[Tensor], Finding], mask: Tensor, sequences: int, pass_token: Tensor) -> Finding:
    """`find(mask [sequences, queries, keys])`, kept while `pass_token`, a tensor of this pass alone, lives."""
    if not may_wait(mask):
        return find(mask[:, 0].expand(sequences, -1, -1))
    state = (find, sequences, None if mask.is_inference() else mask._version)
    known = _known.get(pass_token)
    if known is None or known[0] is not mask or known[1] != state:
        known = _known[pass_token] = mask, state, find(mask[:, 0].expand(sequences, -1, -1))
    return known[2]
