"""What a recording needs to know of an overload of PyTorch's dispatcher, worked out once for each."""

import enum
import functools
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.runtime.torch_internals import is_composite, schema_of


class NotRecordableError(RuntimeError):
    """The block of a `record` did something that a replay could not repeat."""

    @classmethod
    def of(cls, name: str, reason: str) -> "NotRecordableError":
        return cls(f"record: {name} {reason}, so it cannot be replayed")


class Kind(enum.Enum):
    FERRULE = enum.auto()
    METADATA = enum.auto()  # A view or a query of a shape. It runs at once.
    ALLOCATION = enum.auto()
    CONSTANT = enum.auto()  # `torch.tensor`
    COMPOSITE = enum.auto()  # It may return a view, which shows only once it is decomposed.
    HOST_READ = enum.auto()
    RESIZE = enum.auto()
    FOREIGN = enum.auto()


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_ALLOCATIONS = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_HOST_READS = _aten("item _local_scalar_dense is_nonzero equal allclose _pack_padded_sequence _pad_packed_sequence")
_RESIZES = _aten("resize_ resize_as_ _resize_output_ set_")
# These never return a view, and one call replays faster than their parts do.
_KEPT_WHOLE = _aten(
    "scaled_dot_product_attention linear matmul layer_norm rms_norm group_norm softmax log_softmax conv1d conv2d conv3d"
    " one_hot"
)
_READ_ONLY_SHAPES = _aten("zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full")
# Their `out=` overloads add the bias in a second pass, or copy.
_FASTER_WITHOUT_OUT = _aten("linear matmul")
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@dataclass(frozen=True)
class Traits:
    name: str
    kind: Kind
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    """The parameters that the op changes."""
    returned: tuple[str | None, ...]
    """For each result, the parameter that it is, or None if it is new."""
    is_pointwise: bool
    is_random: bool
    has_dynamic_shape: bool
    reads_values: bool
    out_overload: Any
    out_names: tuple[str, ...]
    out_lacks: tuple[str, ...]
    """The tensor options that `out_overload` takes from its output."""


def _kind(func: Any, name: str) -> Kind:
    schema = schema_of(func)
    if func.namespace in ("ferrule", "ferrule_bench", "ferrule_loop"):
        return Kind.FERRULE
    if name in _HOST_READS or torch.Tag.data_dependent_output in func.tags or "tensor_indices" in schema.overload_name:
        return Kind.HOST_READ
    if name in _RESIZES:
        return Kind.RESIZE
    if name == "aten.lift_fresh":
        return Kind.CONSTANT
    if is_composite(func) and (name not in _KEPT_WHOLE or schema.is_mutable):
        return Kind.COMPOSITE
    if name in _ALLOCATIONS and not schema.is_mutable:
        return Kind.ALLOCATION
    if func.is_view or torch.Tag.inplace_view in func.tags or name in ("aten._unsafe_view", "aten.record_stream"):
        return Kind.METADATA
    if name.startswith("aten.unsafe_split") or func.namespace == "profiler":
        return Kind.METADATA
    if schema.returns and not any("Tensor" in str(result.type) for result in schema.returns):
        return Kind.METADATA if func.namespace in ("aten", "prim") else Kind.HOST_READ
    return Kind.FOREIGN


def _find_out_overload(func: Any) -> tuple[Any, tuple[str, ...], tuple[str, ...]]:
    schema = schema_of(func)
    wanted = [(each.name, str(each.type), each.kwarg_only) for each in schema.arguments]
    is_factory = not any("Tensor" in kind for _, kind, _ in wanted)
    for overload_name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, overload_name)
        arguments = schema_of(overload).arguments
        outs = [each for each in arguments if each.is_out]
        # A generated overload only calls the op and copies, and refuses another dtype.
        if [str(each.type) for each in outs] != ["Tensor"] * len(
            schema.returns
        ) or torch.Tag.generated in overload.tags:
            continue
        taken = [(each.name, str(each.type), each.kwarg_only) for each in arguments if not each.is_out]
        lacks = tuple(each[0] for each in wanted if each not in taken and is_factory and each[0] in _TENSOR_OPTIONS)
        if taken == [each for each in wanted if each[0] not in lacks]:
            return overload, tuple(each.name for each in outs), lacks
    return None, (), ()


@functools.cache
def traits_of(func: Any) -> Traits:
    schema = schema_of(func)
    name = schema.name.replace("::", ".")
    kind = _kind(func, name)
    written = {each.name: each.alias_info.before_set for each in schema.arguments if each.is_write and each.alias_info}
    returned = tuple(
        next(
            (key for key, aliases in written.items() if each.alias_info and each.alias_info.before_set == aliases), None
        )
        for each in schema.returns
    )
    may_have_out = kind is Kind.FOREIGN and schema.returns and not written and name not in _FASTER_WITHOUT_OUT
    if any(each.name == "reduction" for each in schema.arguments):  # Some losses resize their output on the way.
        may_have_out = False
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return Traits(
        name,
        kind,
        tuple(each.name for each in schema.arguments),
        tuple(written),
        returned,
        torch.Tag.pointwise in func.tags and not is_random,
        is_random,
        torch.Tag.dynamic_output_shape in func.tags,
        name not in _READ_ONLY_SHAPES,
        *(_find_out_overload(func) if may_have_out else (None, (), ())),
    )
