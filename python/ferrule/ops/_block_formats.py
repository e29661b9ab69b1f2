"""Dequantises the common block formats in PyTorch ops. src/formats describes their bytes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ferrule.runtime.quant_type import QuantType


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].flatten().clone().view(torch.float16).float().unsqueeze(-1)


def _fields(data: Tensor, bits: int, axis: int) -> Tensor:
    """Each byte's fields of `bits` bits, lowest first, along a new axis."""
    return torch.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis)


def _nibble_block(blocks: Tensor, bits: int, has_offset: bool) -> Tensor:
    codes = _fields(blocks[:, -16:], 4, 1).flatten(1)
    if bits == 5:
        codes = codes | (_fields(blocks[:, -20:-16], 1, 2).flatten(1) << 4)
    if has_offset:
        return _half(blocks, 0) * codes + _half(blocks, 2)
    return _half(blocks, 0) * (codes.float() - 2 ** (bits - 1))


def _q8_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


def _q4_k(blocks: Tensor) -> Tensor:
    first, last = blocks[:, 4:12].unflatten(1, (2, 4)), _fields(blocks[:, 12:16], 4, 1)
    scales, minimums = torch.cat([first & 63, last | (first >> 6 << 4)], 2).unbind(1)
    codes = _fields(blocks[:, 16:].unflatten(1, (4, 32)), 4, 2).flatten(1, 2)
    return (_half(blocks, 0) * scales).unsqueeze(-1) * codes - (_half(blocks, 2) * minimums).unsqueeze(-1)


def _q6_k(blocks: Tensor) -> Tensor:
    nibbles = _fields(blocks[:, :128].unflatten(1, (2, 64)), 4, 2).flatten(1)
    pairs = _fields(blocks[:, 128:192].unflatten(1, (2, 32)), 2, 2).flatten(1)
    codes = (nibbles | (pairs << 4)).unflatten(1, (16, 16)).float() - 32
    return (_half(blocks, 208) * blocks[:, 192:208].view(torch.int8)).unsqueeze(-1) * codes


def _floats(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.flatten().clone().view(dtype).float()


DEQUANTIZERS: dict[QuantType, Callable[[Tensor], Tensor]] = {
    QuantType.F32: partial(_floats, dtype=torch.float32),
    QuantType.F16: partial(_floats, dtype=torch.float16),
    QuantType.BF16: partial(_floats, dtype=torch.bfloat16),
    QuantType.Q4_0: partial(_nibble_block, bits=4, has_offset=False),
    QuantType.Q4_1: partial(_nibble_block, bits=4, has_offset=True),
    QuantType.Q5_0: partial(_nibble_block, bits=5, has_offset=False),
    QuantType.Q5_1: partial(_nibble_block, bits=5, has_offset=True),
    QuantType.Q8_0: _q8_0,
    QuantType.Q4_K: _q4_k,
    QuantType.Q6_K: _q6_k,
}
"""From uint8 `[blocks, block_bytes]` to fp32 values, in order."""
