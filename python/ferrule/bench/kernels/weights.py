"""Random weights of any type, and the time that it takes only to read them."""

from functools import lru_cache

import torch
from torch import Tensor

import ferrule
from ferrule.bench.kernels.timing import Timer, timer
from ferrule.runtime.quant_type import QuantType

USUAL_TYPES = [QuantType[name] for name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4")]
_CANDIDATES = 1 << 16


@lru_cache(maxsize=1)
def random_weight(qtype: QuantType, rows: int, width: int, device: torch.device) -> Tensor:
    if qtype.can_quantize:
        return ferrule.quantize(torch.randn(rows, width, device=device) / 64, qtype)
    if width % qtype.block_size != 0:
        raise ValueError(f"rows of {qtype.name} must be whole blocks of {qtype.block_size} values, got {width}")
    # Random bytes, of which those blocks are kept whose values have a usual size.
    blocks = torch.randint(256, (_CANDIDATES, qtype.block_bytes), dtype=torch.uint8, device=device)
    if qtype == QuantType.NVFP4:
        blocks[:, :4] &= 0x3F  # Its scales are unsigned, and decoders differ on a set sign bit.
    largest = ferrule.dequantize(blocks, qtype).abs().amax(-1)
    usual = blocks[(largest > 0.1) & (largest < 4)]
    return usual[torch.randint(len(usual), (rows, width // qtype.block_size), device=device)].flatten(1)


def read_timer(weights: list[Tensor], device: torch.device) -> Timer:
    checksum = torch.zeros(1, dtype=torch.int32, device=device)
    flat = [weight.view(-1)[: weight.numel() // 16 * 16] for weight in weights]
    return timer(lambda i: torch.ops.ferrule_bench.read_probe(checksum, flat[i]), len(flat), device)
