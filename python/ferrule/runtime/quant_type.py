"""The tensor types of GGUF."""

from enum import IntEnum
from numbers import Integral

import torch

from ferrule.runtime.library import query

_INFO = {info["id"]: info for info in query("quant_types")}


class QuantType(IntEnum):
    """A GGUF tensor type, with ggml's id."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I8 = 24
    I16 = 25
    I32 = 26
    I64 = 27
    F64 = 28
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43

    @property
    def block_size(self) -> int:
        """The values in a block; 1 for plain numbers."""
        return _INFO[self.value]["block_size"]

    @property
    def block_bytes(self) -> int:
        return _INFO[self.value]["block_bytes"]

    @property
    def can_dequantize(self) -> bool:
        """Whether the ops take weights of this type."""
        return bool(_INFO[self.value]["can_dequantize"])

    @property
    def can_quantize(self) -> bool:
        return bool(_INFO[self.value]["can_quantize"])


QuantTypeLike = QuantType | int | str

_IDS_BY_NAME = {member.name: member.value for member in QuantType}


def type_id(op: str, qtype: QuantTypeLike) -> int:
    """ggml's id for a type's name, id or member."""
    if isinstance(qtype, str):
        if qtype.upper() in _IDS_BY_NAME:
            return _IDS_BY_NAME[qtype.upper()]
    elif isinstance(qtype, bool) or not isinstance(qtype, (int, Integral)):
        raise TypeError(f"{op}: qtype must be a QuantType, a name or an id, got {type(qtype).__name__}")
    elif (number := int(qtype.value if isinstance(qtype, IntEnum) else qtype)) in _INFO:
        return number
    raise ValueError(f"{op}: qtype must be a GGUF type, such as 'Q4_0' or 2, got {qtype!r}")


def width_of(row_bytes: int, qtype: int) -> int:
    """The values in a row of that many bytes."""
    return row_bytes // _INFO[qtype]["block_bytes"] * _INFO[qtype]["block_size"]


def row_bytes_of(width: int, qtype: int) -> int:
    return width // _INFO[qtype]["block_size"] * _INFO[qtype]["block_bytes"]


FLOAT_TYPES = {torch.float32: QuantType.F32, torch.float16: QuantType.F16, torch.bfloat16: QuantType.BF16}
