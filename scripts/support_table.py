"""Rewrites the table of ops by back end in docs/backends.md, from the kernels that real calls choose.

A back end that this machine cannot run keeps its column, so a name in the table has always been seen to run.
"""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import ferrule

PAGE = Path(__file__).parents[1] / "docs/backends.md"
TABLE = re.compile(r"(?<=<!-- scripts/support_table.py -->\n)(?:\|.*\n)*")
# Where each back end has passed the conformance suite.
RAN_ON = {
    "cpu": "AMD EPYC (AVX2, AVX-512, portable), Intel Xeon (AVX-512, AMX), qemu (NEON, i8mm)",
    "cuda": "NVIDIA H100",
    "sycl": "The OpenCL CPU device only, at widths 16 and 32",
}


def _matmul(tokens: int, qtype: str) -> Callable[[Tensor], object]:
    return lambda x: ferrule.quantized_matmul(x[:tokens], ferrule.quantize(x, qtype), qtype)


def _experts(tokens: int) -> Callable[[Tensor], object]:
    def call(x: Tensor) -> object:
        weight = ferrule.quantize(x.expand(4, -1, -1), "q4_0")
        return ferrule.quantized_moe(x[:1].expand(tokens, -1), weight, "q4_0", x[:1, :2].expand(tokens, -1).int())

    return call


def _rope_write_cache(x: Tensor) -> object:
    q, cos, cache = x[None, None], x[:1], x.new_zeros(1, 64, 1, 64)
    return ferrule.rope_write_cache(q, q, q, cos, cos, cache, cache.clone(), x[:1, :1].long() - 1)


def _decode(heads: int) -> Callable[[Tensor], object]:
    def call(x: Tensor) -> object:
        q, lengths = x.new_ones(1, 1, heads, 576).bfloat16(), x[0, :1].long()
        return ferrule.mla_decode(q, q[0], lengths[None] - 1, lengths, 1, plan=ferrule.mla_plan(lengths))

    return call


def _paged(write: bool) -> Callable[[Tensor], object]:
    def call(x: Tensor) -> object:
        q, lengths = x.bfloat16()[None, None], x[0, :1].long()
        if write:
            ferrule.paged_write_cache(q[0], q[0], q.clone(), q.clone(), lengths - 1)
        return None if write else ferrule.paged_attention(q, q, q, lengths[None] - 1, lengths)

    return call


def _sparse(x: Tensor) -> object:
    q = x.new_ones(1, 128, 576).bfloat16()
    return ferrule.mla_sparse(q, q, x[:1].long(), 1)


def _indexer(x: Tensor) -> object:
    q, lengths = x.bfloat16()[None, None], x[0, :1].long()
    return ferrule.mla_indexer(q, q[..., 0], q[0], lengths[None] - 1, lengths, 2)


def _prefill(x: Tensor) -> object:
    q, starts = x.new_ones(1, 1, 192).bfloat16(), torch.arange(2, device=x.device)
    return ferrule.mla_prefill(q, q, q[..., :128], starts, starts, 1)


def _delta_rule(tokens: int) -> Callable[[Tensor], object]:
    def call(x: Tensor) -> object:
        q, starts = x.new_ones(tokens, 1, 128).bfloat16(), torch.arange(2, device=x.device) * tokens
        return ferrule.gated_delta_rule(q, q, q, -q[..., 0], q[..., 0], x.new_zeros(1, 1, 128, 128), starts)

    return call


CALLS: dict[str, Callable[[Tensor], object]] = {
    "`rms_norm`": lambda x: ferrule.rms_norm(x, None),
    "`add_rms_norm`": lambda x: ferrule.add_rms_norm(x, x, None),
    "`add_rms_norm_`": lambda x: ferrule.add_rms_norm_(x.clone(), x.clone(), None),
    "`gated_rms_norm`": lambda x: ferrule.gated_rms_norm(x, x, None),
    "`layer_norm`": lambda x: ferrule.layer_norm(x, None),
    "`quantize_fp8`": lambda x: ferrule.quantize_fp8(x, per="token"),
    "`rms_norm_fp8`": lambda x: ferrule.rms_norm_fp8(x, None),
    "`add_rms_norm_fp8_`": lambda x: ferrule.add_rms_norm_fp8_(x, x.clone(), None),
    "`concat_quantize_fp8`": lambda x: ferrule.concat_quantize_fp8(x, x, x[0, 0]),
    "`quantize`": lambda x: ferrule.quantize(x, "q4_0"),
    "`dequantize`": lambda x: ferrule.dequantize(ferrule.quantize(x, "q4_0"), "q4_0"),
    "`quantized_embedding`": lambda x: ferrule.quantized_embedding(x[0].long(), ferrule.quantize(x, "q4_0"), "q4_0"),
    "`pack`": lambda x: ferrule.pack(ferrule.quantize(x, "q4_0"), "q4_0"),
    "`quantized_matmul`, 1 token": _matmul(1, "q4_0"),
    "`quantized_matmul`, 64 tokens": _matmul(64, "q4_0"),
    "`quantized_moe`, 1 token": _experts(1),
    "`quantized_moe`, 4096 tokens": _experts(4096),
    "`quantized_matmul`, F16, 1 token": _matmul(1, "f16"),
    "`quantized_matmul`, F16, 64 tokens": _matmul(64, "f16"),
    "`linear`": lambda x: ferrule.linear(x[:1], x),
    "`activation`": lambda x: ferrule.activation(x, "gelu"),
    "`glu`": lambda x: ferrule.glu(x, x),
    "`swiglu`": lambda x: ferrule.swiglu(x, x),
    "`geglu`": lambda x: ferrule.geglu(x, x),
    "`sigmoid_glu`": lambda x: ferrule.sigmoid_glu(x, x),
    "`multiply_add`": lambda x: ferrule.multiply_add(x, x, x),
    "`rope_cos_sin`": lambda x: ferrule.rope_cos_sin(x.long(), x[0]),
    "`rope`": lambda x: ferrule.rope(x[None, None], x[None, None], x[:1], x[:1]),
    "`rope_write_cache`": _rope_write_cache,
    "`attention`, 1 token": lambda x: ferrule.attention(*(each.bfloat16()[None, None] for each in (x[:1], x, x))),
    "`paged_write_cache`": _paged(write=True),
    "`paged_attention`": _paged(write=False),
    "`moe_route`": lambda x: ferrule.moe_route(x, 2),
    "`moe_combine`": lambda x: ferrule.moe_combine(x, x[0]),
    "`sample`": ferrule.sample,
    "`mla_write_cache`": lambda x: ferrule.mla_write_cache(x[:, :48], x[:, 48:], x.clone()[None], x[0].long()),
    "`mla_gather_cache`": lambda x: ferrule.mla_gather_cache(x[:, None], x.long(), x[0].long(), 64),
    "`mla_plan`": lambda x: ferrule.mla_plan(x[0].long()),
    "`mla_decode`, 16 heads": _decode(16),
    "`mla_decode`, 128 heads": _decode(128),
    "`mla_sparse`, 128 heads": _sparse,
    "`mla_indexer`": _indexer,
    "`mla_prefill`": _prefill,
    "`merge_attention`": lambda x: ferrule.merge_attention(x, x[0], x, x[0]),
    "`causal_conv1d`": lambda x: ferrule.causal_conv1d(x, x[:, :4], x.clone()[None], torch.arange(2, device=x.device)),
    "`gated_delta_rule`, 1 token": _delta_rule(1),
    "`gated_delta_rule`, 64 tokens": _delta_rule(64),
}


def kernel_of(call: Callable[[Tensor], object], backend: str) -> str:
    # AMX has a kernel of its own, and the table must not depend on the processor.
    with ferrule.use_backend("cpu:portable" if backend == "cpu" else backend), ferrule.trace() as calls:
        call(torch.ones(64, 64, device="cuda" if backend == "cuda" else "cpu"))
    return f"`{calls[-1].kernel.partition(' (')[0]}`"


def updated(page: str) -> str:
    lines = TABLE.findall(page)[0].splitlines()
    known = {
        cells[0]: dict(zip(RAN_ON, cells[1:], strict=False)) for line in lines for cells in [line[2:-2].split(" | ")]
    }
    rows = [["Op", *RAN_ON], ["---"] * (1 + len(RAN_ON))]
    usable = ferrule.backends()
    for op, call in CALLS.items():
        kept = known.get(op, {})
        rows.append([op, *(kernel_of(call, name) if name in usable else kept.get(name, "not run") for name in RAN_ON)])
    rows.append(["**Ran on**", *RAN_ON.values()])
    return TABLE.sub(lambda _: "".join(f"| {' | '.join(row)} |\n" for row in rows), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
