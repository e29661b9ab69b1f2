"""Sequences on shuffled pages."""

import torch
from torch import Tensor

PAGE = 64
RAGGED = [32768, 16384, *range(100, 1000, 30)]


def shuffled_pages(counts: list[int], device: torch.device, size: int = PAGE) -> tuple[Tensor, Tensor, int]:
    """The block table, the lengths, and the number of pages."""
    columns = torch.tensor([-(-count // size) for count in counts], device=device)
    used = torch.arange(int(columns.max()), device=device) < columns[:, None]
    pages = torch.randperm(int(columns.sum()), device=device, dtype=torch.int32)
    table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, pages)
    return table, torch.tensor(counts, device=device, dtype=torch.int32), len(pages)


def context_of(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else "ragged"
