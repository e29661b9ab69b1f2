"""What the ops on paged caches share."""

from typing import Any

import torch
from torch import Tensor

from ferrule.ops._fallback import refuse_on_cpu
from ferrule.ops._inference import needs_grad
from ferrule.ops.fp8 import write_codes


def write_outside_graph(op: Any, *arguments: Any) -> None:
    """A cache takes no part in autograd's graph."""
    if needs_grad(*arguments):
        arguments = tuple(each.detach() if isinstance(each, Tensor) else each for each in arguments)
    op(*arguments)


def values_of(elements: Tensor, scale: Tensor | None) -> Tensor:
    return elements.float() if scale is None else elements.float() * scale.reshape(())


def rows_of(cache: Tensor, pages: Tensor, length: int, scale: Tensor | None, first: int = 0) -> Tensor | None:
    """A sequence's rows from `first` on. None if an index is past its table."""
    size = max(cache.shape[1], 1)
    capacity = len(pages) * cache.shape[1] if len(cache) else 0
    if not 0 <= length <= capacity:
        refuse_on_cpu(cache, f"seq_lens must be in [0, {capacity}], which block_table and cache hold, got {length}")
        return None
    pages = pages[first // size : -(-length // size)].long()
    if len(outside := pages[(pages < 0) | (pages >= len(cache))]):
        refuse_on_cpu(cache, f"block_table must be in [0, {len(cache)}), got {outside[0].item()}")
        return None
    return values_of(cache[pages].flatten(0, 1)[first % size :][: length - first], scale)


def checked_slot_count(cache: Tensor, slots: Tensor) -> int:
    """How many slots the cache has. On the CPU, a slot past them is refused."""
    count = cache.shape[:2].numel()
    if len(outside := slots[slots >= count]):
        refuse_on_cpu(cache, f"slots must be below {count}, got {outside[0].item()}")
    return count


def write_slots(cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    count = checked_slot_count(cache, slots)
    kept = (slots >= 0) & (slots < count)
    values = values[kept].to(torch.float32)
    rows = values.to(cache.dtype)
    if scale is not None:
        write_codes(rows, values, scale)
    cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = rows
