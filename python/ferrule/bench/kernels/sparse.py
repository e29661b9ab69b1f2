"""Sparse latent attention and its indexer in DeepSeek V3.2's sizes, beside a plain read of the cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule.bench.kernels.mla import import_flash_mla
from ferrule.bench.kernels.pages import PAGE, shuffled_pages
from ferrule.bench.kernels.timing import Case, Plan, Timer, timer
from ferrule.bench.kernels.weights import read_timer

_LATENT, _WIDTH, _TOP_K, _SCALE = 512, 576, 2048, 192**-0.5
_INDEX_HEADS, _INDEX_SIZE = 64, 128
# Each is the sequences, the queries of each, its length, and the heads.
_GPU_SIZES = [(1, 4096, 8192, 128), (64, 1, 32768, 128), (128, 2, 32768, 128)]
_CPU_SIZES = [(1, 32, 8192, 16), (4, 1, 32768, 16)]


def _flash_mla(plan: Plan, q: Tensor, cache: Tensor, slots: Tensor) -> dict[str, Timer]:
    """It has a prefill kernel for bf16, and a decode kernel for FP8 with a scale for every 128 latent values."""
    flash_mla = import_flash_mla(plan) if plan.device.type == "cuda" and q.shape[2] % 64 == 0 else None
    if flash_mla is None:
        return {}
    if cache.dtype == torch.bfloat16:
        rows = q.flatten(0, 1), cache.flatten(0, 1)[:, None], slots.flatten(0, 1)[:, None]
        return {"FlashMLA": timer(lambda _: flash_mla.flash_mla_sparse_fwd(*rows, _SCALE), 1, plan.device)}
    parts = cache[..., :_LATENT], q.new_ones(*cache.shape[:2], 4).float(), cache[..., _LATENT:].bfloat16()
    packed = torch.cat([part.view(torch.uint8) for part in parts], -1)[:, :, None].view(cache.dtype)
    arguments = q, packed, None, None, _LATENT, *flash_mla.get_mla_metadata(), _SCALE
    decode = partial(flash_mla.flash_mla_with_kvcache, *arguments, is_fp8_kvcache=True, indices=slots)
    return {"FlashMLA": timer(lambda _: decode(), 1, plan.device)}


def _index(plan: Plan, sequences: int, queries: int, length: int) -> tuple[Callable[..., Tensor], Tensor]:
    table, lengths, pages = shuffled_pages([length] * sequences, plan.device)
    random = partial(torch.randn, device=plan.device, dtype=torch.bfloat16)
    q, keys = random(sequences, queries, _INDEX_HEADS, _INDEX_SIZE), random(pages, PAGE, _INDEX_SIZE)
    return partial(ferrule.mla_indexer, q, random(q.shape[:3]), keys, table, lengths, _TOP_K), keys


def _indexer(plan: Plan, sequences: int, queries: int, length: int, _: int) -> Case:
    index, keys = _index(plan, sequences, queries, length)
    out = index()
    ours, ceiling = timer(lambda _: index(out=out), 1, plan.device), read_timer([keys.view(torch.uint8)], plan.device)
    return Case("mla_indexer", f"{sequences} x {queries} x {length}", ours, ceiling, {})


def _sparse(plan: Plan, sequences: int, queries: int, length: int, heads: int) -> Case:
    """A decode has an FP8 cache."""
    index, keys = _index(plan, sequences, queries, length)
    slots, is_fp8 = index(), queries <= 8
    cache = torch.randn(len(keys), PAGE, _WIDTH, device=plan.device, dtype=torch.bfloat16)
    cache, cache_scale = (cache.to(torch.float8_e4m3fn), torch.ones(1, device=plan.device)) if is_fp8 else (cache, None)
    q = torch.randn(sequences, queries, heads, _WIDTH, device=plan.device, dtype=torch.bfloat16)
    attend = partial(ferrule.mla_sparse, q.flatten(0, 1), cache, slots.flatten(0, 1), _SCALE, cache_scale=cache_scale)
    out = attend()
    peers = _flash_mla(plan, q, cache, slots) if plan.with_peers else {}
    ceiling = read_timer([cache.flatten(0, 1).view(torch.uint8)[slots.unique().clamp(min=0)]], plan.device)
    shape = f"{sequences} x {queries} x {length} x {heads}"
    return Case("mla_sparse" + " FP8" * is_fp8, shape, timer(lambda _: attend(out=out), 1, plan.device), ceiling, peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    """A shape is tokens by heads, and is decoded."""
    sizes = _CPU_SIZES if plan.device.type == "cpu" else _GPU_SIZES
    if plan.shapes or plan.batches:
        sizes = [(batch, 1, *shape) for shape in plan.shapes or [(32768, 128)] for batch in plan.batches or [1]]
    return [partial(case, plan, *size) for case in (_sparse, _indexer) for size in sizes]
