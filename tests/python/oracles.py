"""Expected values from outside Ferrule: fp64 formulas and the `gguf` package."""

import gguf
import numpy as np
import torch

from ferrule import QuantType

FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]
BLOCK_TYPES = [kind for kind in QuantType if kind.can_dequantize and kind.block_size > 1]


def norm(x, weight, eps=1e-6, offset=0.0):
    x = x.double()
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * (weight.double() + offset)


def assert_norm(got, expected):
    """1 ulp for 16-bit types, 1e-5 for fp32."""
    info = torch.finfo(got.dtype)
    rtol = 1e-5 if got.dtype == torch.float32 else info.eps
    torch.testing.assert_close(got.cpu().double(), expected.cpu(), rtol=rtol, atol=info.tiny * info.eps)


def random_bytes(qtype, *shape):
    """Every bit is random, so some scales are infinite or NaN."""
    *outer, width = shape
    return torch.randint(256, (*outer, width // qtype.block_size * qtype.block_bytes), dtype=torch.uint8)


def usual_bytes(qtype, *shape):
    """Random blocks whose values have a usual size."""
    *outer, width = shape
    blocks = random_bytes(qtype, 4096, qtype.block_size)
    largest = dequantize(blocks, qtype).abs().amax(-1)
    usual = blocks[(largest > 0.1) & (largest < 4)]
    return usual[torch.randint(len(usual), (*outer, width // qtype.block_size))].flatten(-2)


def _low_bit_values(weight, qtype):
    """The `gguf` package lacks Q1_0 and Q2_0. This restates ggml's source; test_ggml.py asks ggml itself."""
    blocks = weight.cpu().reshape(-1, qtype.block_bytes)
    bits = 128 // qtype.block_size
    codes = (blocks[:, 2:, None].int() >> torch.arange(0, 8, bits)).flatten(1) % 2**bits
    values = blocks[:, :2].flatten().clone().view(torch.float16).float()[:, None] * (codes * (2 // bits) - 1)
    return values.view(*weight.shape[:-1], -1)


def dequantize(weight, qtype):
    if qtype in (QuantType.Q1_0, QuantType.Q2_0):
        return _low_bit_values(weight, qtype)
    with np.errstate(all="ignore"):
        return torch.tensor(gguf.dequantize(weight.cpu().numpy(), gguf.GGMLQuantizationType(qtype)))


def quantize(values, qtype):
    data = gguf.quantize(values.float().cpu().numpy(), gguf.GGMLQuantizationType(qtype))
    return torch.tensor(data).contiguous().view(torch.uint8)


def relative_error(got, expected):
    expected = expected.double().cpu()
    return ((got.double().cpu() - expected).norm() / expected.norm()).item()


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def gated_norm(x, gate, weight, eps=1e-6, activation="silu", norm_before_gate=True, group_size=None):
    x, gate, weight = (tensor.cpu().double() for tensor in (x, gate, weight))
    factor = gate.sigmoid() * (gate if activation == "silu" else 1)
    groups = (x if norm_before_gate else x * factor).unflatten(-1, (-1, group_size or x.shape[-1]))
    return norm(groups, None, eps).flatten(-2) * weight * (factor if norm_before_gate else 1)


def assert_split(got, expected):
    """3 ulp and 1e-6."""
    rtol = 1e-5 if got.dtype == torch.float32 else torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.cpu().double(), expected, rtol=3 * rtol, atol=1e-6)


def fp8(x, per="tensor", group_size=128, scale_ub=torch.inf):
    spans = x.cpu().float().reshape(-1, {"tensor": x.numel(), "token": x.shape[-1], "group": group_size}[per])
    largest = torch.where(spans.isfinite(), spans.abs(), 0).amax(-1, keepdim=True)
    scale = (largest.clamp(max=scale_ub) / 448).clamp(min=1 / (448 * 512))
    q = torch.where(spans.isnan(), torch.nan, spans / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return q.view(x.shape), scale.view([1] if per == "tensor" else [*x.shape[:-1], -1])
