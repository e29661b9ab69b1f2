"""Latent attention in DeepSeek's sizes, beside a plain read of its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import ferrule
from ferrule.bench.kernels.pages import PAGE, RAGGED, context_of, shuffled_pages
from ferrule.bench.kernels.timing import Case, Plan, Timer, copies_for, timer
from ferrule.bench.kernels.weights import read_timer

_LATENT, _WIDTH = 512, 576
_KEY, _VALUE = 192, 128
_SCALE = _KEY**-0.5
# Each is the heads and the lengths.
_GPU_DECODES = [(16, [4096]), (16, [32768]), (16, [4096] * 32), (16, [4096] * 128), (128, [4096] * 64), (16, RAGGED)]
_CPU_DECODES = [(16, [4096]), (16, [4096] * 8), (128, [4096])]


def import_flash_mla(plan: Plan) -> Any:
    try:
        import flash_mla
    except ImportError:
        plan.note("FlashMLA is left out: the package flash_mla is not installed.")
        return None
    return flash_mla


def _flash_mla(plan: Plan, q: Tensor, caches: list[Tensor], table: Tensor, lengths: Tensor) -> dict[str, Timer]:
    if (flash_mla := import_flash_mla(plan)) is None:
        return {}
    schedule = flash_mla.get_mla_metadata(lengths, q.shape[2], 1)

    def call(i: int) -> Any:
        return flash_mla.flash_mla_with_kvcache(q, caches[i][:, :, None], table, lengths, _LATENT, *schedule, _SCALE)

    return {"FlashMLA": timer(call, len(caches), plan.device)}


def _absorbed(plan: Plan, q: Tensor, caches: list[Tensor], count: int) -> dict[str, Timer]:
    """In fp32, over rows that need no table."""
    queries, rows = q[:, 0].float() * _SCALE, [cache.float().view(len(q), -1, _WIDTH)[:, :count] for cache in caches]
    forms = {
        "PyTorch": lambda i: (queries @ rows[i].mT).softmax(-1) @ rows[i][..., :_LATENT],
        "PyTorch, keys first": lambda i: (rows[i] @ queries.mT).mT.softmax(-1) @ rows[i][..., :_LATENT],
    }
    return {name: timer(form, len(rows), plan.device) for name, form in forms.items()}


def _decode(plan: Plan, heads: int, counts: list[int], is_fp8: bool) -> Case:
    device = plan.device
    table, lengths, pages = shuffled_pages(counts, device)
    cache = torch.randn(pages, PAGE, _WIDTH, device=device, dtype=torch.bfloat16)
    cache, cache_scale = ferrule.quantize_fp8(cache) if is_fp8 else (cache, None)
    caches = [cache.clone() for _ in range(copies_for(cache.nbytes))]
    q = torch.randn(len(counts), 1, heads, _WIDTH, device=device, dtype=torch.bfloat16)
    decode = partial(ferrule.mla_decode, q, block_table=table, seq_lens=lengths, scale=_SCALE, cache_scale=cache_scale)
    decode = partial(decode, plan=ferrule.mla_plan(lengths), out=decode(cache))

    peers: dict[str, Timer] = {}
    if plan.with_peers and not is_fp8:
        if device.type == "cuda":
            peers = _flash_mla(plan, q, caches, table, lengths)
        elif len(set(counts)) == 1:
            peers = _absorbed(plan, q, caches, counts[0])
    ceiling = read_timer([each.view(torch.uint8) for each in caches], device)
    ours = timer(lambda i: decode(caches[i]), len(caches), device)
    return Case("mla_decode" + " FP8" * is_fp8, f"{len(counts)} x {heads} x {context_of(counts)}", ours, ceiling, peers)


def _sdpa(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Timer]:
    dtype = torch.float32 if plan.device.type == "cpu" else q.dtype
    q, k, v = (each.transpose(0, 1)[None].to(dtype).contiguous() for each in (q, k, v))
    forms = {"SDPA, padded values": (SDPBackend.FLASH_ATTENTION, pad(v, (0, _KEY - _VALUE)))}
    if plan.device.type == "cuda":
        forms["cuDNN"] = SDPBackend.CUDNN_ATTENTION, v

    def call(backend: SDPBackend, values: Tensor, _: int) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, values, is_causal=True)

    peers = {}
    for name, form in forms.items():
        try:
            peers[name] = timer(partial(call, *form), 1, plan.device)
        except RuntimeError:
            plan.note(f"{name} is left out: PyTorch has no such kernel here.")
    return peers


def _prefill(plan: Plan, tokens: int, heads: int) -> Case:
    q, k, v = (torch.randn(tokens, heads, size, device=plan.device).bfloat16() for size in (_KEY, _KEY, _VALUE))
    starts = torch.tensor([0, tokens], device=plan.device)
    prefill = partial(ferrule.mla_prefill, q, k, v, starts, starts, _SCALE)
    out = prefill()
    ceiling = read_timer([torch.cat([q, k, v], -1).view(torch.uint8)], plan.device)
    peers = _sdpa(plan, q, k, v) if plan.with_peers else {}
    return Case("mla_prefill", f"{tokens} x {heads}", timer(lambda _: prefill(out=out), 1, plan.device), ceiling, peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    """A shape is tokens by heads."""
    on_cpu = plan.device.type == "cpu"
    decodes = _CPU_DECODES if on_cpu else _GPU_DECODES
    if plan.shapes or plan.batches:
        shapes = plan.shapes or [(4096, 16)]
        decodes = [(heads, [tokens] * batch) for tokens, heads in shapes for batch in plan.batches or [1]]
    return [
        *(partial(_decode, plan, heads, counts, is_fp8) for is_fp8 in (False, True) for heads, counts in decodes),
        *(partial(_prefill, plan, *shape) for shape in plan.shapes or [(2048 if on_cpu else 8192, 16)]),
    ]
