"""Paged grouped-query attention with 8 key heads of size 128, beside a plain read of the caches."""

from collections.abc import Callable
from functools import partial

import torch

import ferrule
from ferrule.bench.kernels.pages import RAGGED, context_of, shuffled_pages
from ferrule.bench.kernels.timing import Case, Plan, copies_for, timer
from ferrule.bench.kernels.weights import read_timer

_KEY_HEADS, _SIZE, _PAGE = 8, 128, 16
# Each is the queries of a sequence, and the lengths.
_GPU_DECODES = [(1, [4096]), (1, [1024] * 32), (1, [4096] * 32), (4, [4096] * 32), (1, [4096] * 128), (1, RAGGED)]
_CPU_DECODES = [(1, [4096]), (1, [4096] * 8), (4, [4096] * 8)]


def _decode(plan: Plan, queries: int, counts: list[int], heads: int, is_fp8: bool) -> Case:
    table, lengths, pages = shuffled_pages(counts, plan.device, _PAGE)
    random = partial(torch.randn, device=plan.device, dtype=torch.bfloat16)
    both = random(2, pages, _PAGE, _KEY_HEADS, _SIZE)
    both, scale = ferrule.quantize_fp8(both) if is_fp8 else (both, None)
    caches = [both.clone() for _ in range(copies_for(both.nbytes))]
    q = random(len(counts), queries, heads, _SIZE)
    attend = partial(
        ferrule.paged_attention, q, block_table=table, seq_lens=lengths, key_scale=scale, value_scale=scale
    )
    out = attend(*both)
    ours = timer(lambda i: attend(*caches[i], out=out), len(caches), plan.device)
    ceiling = read_timer([each.view(torch.uint8) for each in caches], plan.device)
    shape = f"{len(counts)} x {queries} x {heads} x {context_of(counts)}"
    return Case("paged_attention" + " FP8" * is_fp8, shape, ours, ceiling, {})


def cases(plan: Plan) -> list[Callable[[], Case]]:
    """A shape is tokens by heads."""
    decodes = [
        (queries, counts, 32) for queries, counts in (_CPU_DECODES if plan.device.type == "cpu" else _GPU_DECODES)
    ]
    if plan.shapes or plan.batches:
        shapes = plan.shapes or [(4096, 32)]
        decodes = [(1, [tokens] * batch, heads) for tokens, heads in shapes for batch in plan.batches or [1]]
    if odd := [heads for *_, heads in decodes if heads % _KEY_HEADS != 0]:
        raise ValueError(f"--shape for paged must have a multiple of {_KEY_HEADS} heads, got {odd[0]}")
    return [partial(_decode, plan, *decode, is_fp8) for is_fp8 in (False, True) for decode in decodes]
