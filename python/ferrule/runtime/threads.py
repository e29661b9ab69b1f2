"""Ferrule's kernels run on PyTorch's threads, whose default number ignores a container's CPU quota."""

import os

import torch

from ferrule.runtime.library import query


def follow_cpu_quota(root: str = "/") -> None:
    """A number that the environment asks for stays."""
    quota = query("cpu_quota", os.fsencode(root))
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if quota is not None and not is_chosen and torch.get_num_threads() > quota:
        torch.set_num_threads(quota)
