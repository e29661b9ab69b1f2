"""A DeltaNet layer's two states. They live in Transformers' cache, in its shapes, with strides that suit the ops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import LinearAttentionLayer

# Only newer releases of Transformers count a recurrent layer's tokens.
_COUNT = "cumulative_length_linear"


@dataclass
class Chunk:
    """A recorded step of several tokens, of which the states may in the end take only the first."""

    starts: Tensor
    updates: list[Callable[[], Any]] = field(default_factory=list)
    """For each layer, what gives the tokens to its states again."""
    inputs: list[Tensor] = field(default_factory=list)
    """What those read."""


@dataclass
class States:
    conv: Tensor
    """`[B, C, W]`. No result depends on the oldest column, in Transformers either, so it is not kept up."""
    recurrent: Tensor
    """`[B, HV, K, V]`"""
    starts: Tensor
    chunk: Chunk | None = None

    @classmethod
    def zeros(cls, net: Any, x: Tensor) -> "States":
        conv, recurrent = _shapes(net, len(x))
        rows = x.new_zeros(*recurrent[:2], recurrent[3], recurrent[2], dtype=torch.float32)
        return cls(x.new_zeros(conv), rows.mT, _starts(x))

    @classmethod
    def advanced_in(cls, layer: Any, net: Any, x: Tensor) -> "States":
        """Those of a cache layer, which from now on counts the tokens of `x [B, S, hidden]` as seen."""
        if not layer.is_conv_states_initialized[0]:
            empty = cls.zeros(net, x)
            layer.lazy_initialization(conv_states=empty.conv, recurrent_states=empty.recurrent)
        elif not layer.has_previous_state[0]:
            layer.conv_states[0].zero_()
            layer.recurrent_states[0].zero_()
        if not torch.compiler.is_compiling():  # Beams and the original layer leave it the other way round.
            layer.recurrent_states[0] = _by_columns(layer.recurrent_states[0])
        layer.has_previous_state[0] = True
        if hasattr(layer, _COUNT):
            getattr(layer, _COUNT).add_(x.shape[1])
        chunk = getattr(layer, "chunk", None)
        return cls(
            layer.conv_states[0], layer.recurrent_states[0], _starts(x) if chunk is None else chunk.starts, chunk
        )


def _shapes(net: Any, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (sequences, net.conv_dim, net.conv_kernel_size), (sequences, net.num_v_heads, net.head_k_dim, net.head_v_dim)


def _starts(x: Tensor) -> Tensor:
    return torch.arange(0, (len(x) + 1) * x.shape[1], x.shape[1], device=x.device)


def _by_columns(state: Tensor) -> Tensor:
    return state if state.stride(-2) == 1 else state.mT.contiguous().mT


def fits(layer: Any, net: Any, sequences: int) -> bool:
    """It is a plain cache layer that keeps no past, and is new or has the states of this many sequences."""
    if type(layer) is not LinearAttentionLayer or layer.record_past:
        return False
    shapes = tuple(None if each[0] is None else each[0].shape for each in (layer.conv_states, layer.recurrent_states))
    return shapes in ((None, None), _shapes(net, sequences))


def layer_in(cache: Any, net: Any, sequences: int) -> Any:
    """None if only the original code can deal with this cache."""
    is_known = type(cache) in (DynamicCache, StaticCache) and not cache.offloading and net.layer_idx < len(cache.layers)
    return cache.layers[net.layer_idx] if is_known and fits(cache.layers[net.layer_idx], net, sequences) else None


def prepare_for_replay(layer: Any) -> None:
    """Gives a cache layer's states the strides that suit the ops, so that a recorded step changes them in place."""
    layer.conv_states[0] = _by_columns(layer.conv_states[0])
    layer.recurrent_states[0] = _by_columns(layer.recurrent_states[0])
