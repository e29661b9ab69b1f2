"""A causal mask as its description. As a matrix it would take the square of a prompt's length in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, sdpa_mask

from ferrule.transformers.attention.step_cache import StepLength

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")),
    Tensor.dim,
    Tensor.size,
    Tensor.is_floating_point,
}


@dataclass(eq=False)
class Causal:
    """The queries are the last of the keys, or in a recorded step the last of the first `lengths` keys."""

    queries: int
    keys: int
    window: int | None
    key_mask: Tensor | None
    """`[sequences, keys]`, false for padding."""
    lengths: Tensor | None
    dtype: torch.dtype
    """Of the matrix: bool, or a float that is added to the scores."""
    device: torch.device
    build: Callable[[], Tensor]
    derived: dict[Any, Any] = field(default_factory=dict)
    """What the layers of one pass share."""

    @cached_property
    def matrix(self) -> Tensor:
        return self.build()

    def part(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[sequences or 1, ..., Q, K]` of the matrix, for the indices `queries [..., Q]` and `keys [..., K]`."""
        distance = (queries + self.keys - self.queries)[..., None] - keys[..., None, :]
        seen = (distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window))[None]
        if self.key_mask is not None:
            seen = seen & self.key_mask[:, keys].unsqueeze(-2)
        if self.dtype == torch.bool:
            return seen
        return torch.where(seen, torch.zeros((), dtype=self.dtype, device=self.device), torch.finfo(self.dtype).min)


class CausalMask(Tensor):
    """Becomes the matrix where a model's own code computes with it."""

    causal: Causal

    @classmethod
    def of(cls, causal: Causal, sequences: int) -> "CausalMask":
        shape = sequences, 1, causal.queries, causal.keys
        mask = torch.empty((), dtype=causal.dtype, device=causal.device).expand(shape).as_subclass(cls)
        mask.causal = causal
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.__getitem__ and (last := _last_queries(*args)) is not None:
            return last
        args, kwargs = tree_map_only(cls, lambda mask: mask.causal.matrix, (args, kwargs or {}))
        return func(*args, **kwargs)


def causal_of(mask: Any) -> Causal | None:
    """None once the matrix exists, since the model may have changed that."""
    return mask.causal if type(mask) is CausalMask and "matrix" not in vars(mask.causal) else None


def _last_queries(mask: Any, index: Any) -> CausalMask | None:
    """For `mask[..., -n:, :]`, with which a model skips queries whose logits are not wanted."""
    causal, whole = causal_of(mask), slice(None)
    if causal is None or type(index) is not tuple or not all(type(each) is slice or each is ... for each in index):
        return None
    if index[:-2] not in ((...,), (whole, whole)) or index[-1] != whole or index[-2] != slice(index[-2].start, None):
        return None
    count = len(range(causal.queries)[index[-2].start :])
    if count == causal.queries:
        return mask

    def build() -> Tensor:
        queries, keys = (torch.arange(size, device=causal.device) for size in (count, causal.keys))
        return last.part(queries, keys)[:, None].expand(mask.shape[0], -1, -1, -1)

    last = replace(causal, queries=count, build=build, derived={})
    return CausalMask.of(last, mask.shape[0])


def _is_causal(options: dict[str, Any]) -> bool:
    """Transformers allows the skip only for a causal mask that may have a window or chunks, and nothing else."""
    size, config = options.get("local_size"), options.get("config")
    is_window = size == getattr(config, "sliding_window", None) != getattr(config, "attention_chunk_size", None)
    return options.get("allow_is_causal_skip", False) and (size is None or is_window)


def _create(dense: Callable[..., Tensor], options: dict[str, Any]) -> Tensor | None:
    offset, padding = options.get("q_offset", 0), options.get("attention_mask")
    queries, keys, first = options["q_length"], options["kv_length"], options.get("kv_offset", 0)
    window, lengths = options.get("local_size"), None

    def build() -> Tensor:
        return dense(**options | {"allow_is_causal_skip": False})

    if isinstance(offset, StepLength):
        lengths = offset.lengths_for_mask(first, window)
        if not _is_causal(options):
            return build()
    elif not _is_causal(options) or type(offset) is not int or offset + queries != first + keys:
        return dense(**options)
    if padding is not None and (padding.dim() != 2 or padding.shape[1] < first + keys):
        return build()

    key_mask = None if padding is None else padding[:, first : first + keys]
    if lengths is None:
        window = window if window is not None and window < keys else None
        is_capturing = key_mask is not None and key_mask.is_cuda and torch.cuda.is_current_stream_capturing()
        key_mask = None if key_mask is None or (not is_capturing and key_mask.all()) else key_mask
        if dense is sdpa_mask and key_mask is None and window is None and queries in (1, keys):
            return None  # SDPA is causal by itself.
    dtype, device = torch.bool if dense is sdpa_mask else options["dtype"], torch.device(options["device"])
    return CausalMask.of(Causal(queries, keys, window, key_mask, lengths, dtype, device, build), options["batch_size"])


def create_sdpa_mask(**options: Any) -> Tensor | None:
    return sdpa_mask(**options) if torch.compiler.is_compiling() else _create(sdpa_mask, options)


def create_eager_mask(**options: Any) -> Tensor | None:
    return eager_mask(**options) if torch.compiler.is_compiling() else _create(eager_mask, options)
