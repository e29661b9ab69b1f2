"""Which type each matrix gets. The mixes are llama.cpp's, which spend more bits where errors cost the most."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ferrule.runtime.quant_type import QuantType, QuantTypeLike, type_id

# For widths that are no multiple of 256.
_NARROW_TYPES = {
    QuantType.Q3_K: QuantType.IQ4_NL,
    QuantType.Q4_K: QuantType.Q5_0,
    QuantType.Q5_K: QuantType.Q5_1,
    QuantType.Q6_K: QuantType.Q8_0,
    QuantType.IQ4_XS: QuantType.IQ4_NL,
}
_ROLES = {
    "values": r"(v_proj|value|to_v)$",
    "qkv": r"(qkv_proj|query_key_value|c_attn|Wqkv|in_proj_qkv|in_proj_qkvz)$",
    "attention_output": r"(o_proj|(attn|attention)\.(out_proj|c_proj|dense)|to_out\.0)$",
    "down": r"(down_proj|fc2|dense_4h_to_h|w2|output_linear|mlp\.c_proj)$",
}


@dataclass(frozen=True)
class Place:
    """Where a matrix is in its model."""

    role: str
    """One of `_ROLES`, "head", or empty."""
    layer: int = 0
    layers: int = 1
    heads_per_key_head: int = 1

    def is_in_first(self, parts: int) -> bool:
        return self.layer < self.layers // parts

    @property
    def wants_more_bits(self) -> bool:
        """The first and last eighth of the layers, and every third between them."""
        eighth = self.layers // 8
        return self.layer < eighth or self.layer >= 7 * self.layers // 8 or (self.layer - eighth) % 3 == 2


def role_of(path: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(rf"(^|\.){pattern}", path)), "")


def type_for_width(qtype: QuantType, width: int) -> QuantType | None:
    """None if the width fits no block."""
    return next((each for each in (qtype, _NARROW_TYPES.get(qtype, qtype)) if width % each.block_size == 0), None)


@dataclass(frozen=True)
class Mix:
    name: str
    usual: QuantType
    exception: Callable[[Place], QuantType | None] = lambda _: None

    def type_at(self, place: Place, width: int) -> QuantType | None:
        if place.role == "head" and 8 * self.usual.block_bytes <= 6 * self.usual.block_size:
            return type_for_width(QuantType.Q6_K, width)
        return type_for_width(self.exception(place) or self.usual, width)

    def types_for(self, width: int) -> set[QuantType | None]:
        """All that a matrix may get."""
        places = (Place(role, layer, 16, 4) for role in (*_ROLES, "head", "") for layer in (0, 5))
        return {self.type_at(place, width) for place in places}


def _q3_k_m(place: Place) -> QuantType | None:
    if (place.role == "values" and place.layer < 2) or (place.role == "down" and place.is_in_first(16)):
        return QuantType.Q5_K
    return QuantType.Q4_K if place.role in _ROLES else None


def _q4_k_s(place: Place) -> QuantType | None:
    is_early = (place.role == "values" and place.layer < 4) or (place.role == "down" and place.is_in_first(8))
    return QuantType.Q5_K if is_early else None


def _medium(qkv: QuantType) -> Callable[[Place], QuantType | None]:
    def exception(place: Place) -> QuantType | None:
        if place.role in ("values", "down") and place.wants_more_bits:
            return QuantType.Q6_K
        return qkv if place.role == "qkv" else None

    return exception


def _iq4(place: Place) -> QuantType | None:
    is_dear = (place.role == "values" and place.heads_per_key_head >= 4) or (
        place.role == "down" and place.is_in_first(8)
    )
    return QuantType.Q5_K if is_dear else None


MIXES = {
    mix.name.lower(): mix
    for mix in (
        *(Mix(kind.name, kind) for kind in QuantType if kind.can_quantize and kind.block_size > 1),
        Mix("Q3_K_S", QuantType.Q3_K),
        Mix("Q3_K_M", QuantType.Q3_K, _q3_k_m),
        Mix("Q4_K_S", QuantType.Q4_K, _q4_k_s),
        Mix("Q4_K_M", QuantType.Q4_K, _medium(QuantType.Q5_K)),
        Mix("Q5_K_S", QuantType.Q5_K),
        Mix("Q5_K_M", QuantType.Q5_K, _medium(QuantType.Q6_K)),
        Mix("IQ4_NL", QuantType.IQ4_NL, _iq4),
        Mix("IQ4_XS", QuantType.IQ4_XS, _iq4),
    )
}


def mix_of(function: str, quantize: QuantTypeLike) -> Mix:
    """The one that a `quantize` argument names."""
    try:
        return MIXES[(quantize if isinstance(quantize, str) else QuantType(type_id(function, quantize)).name).lower()]
    except (KeyError, ValueError):
        raise ValueError(f"{function}: quantize must be one of {', '.join(MIXES)}, got {quantize!r}") from None
