"""A DeltaNet layer's two states. They live in the stock cache, in its shapes, with the strides that suit the ops."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import LinearAttentionLayer

from ferrule.transformers.replayable import Counters

# Only newer releases of Transformers count a recurrent layer's tokens.
_COUNT = "cumulative_length_linear"


@dataclass
class States:
    conv: Tensor
    """`[B, C, W]`. No result depends on the oldest column, in Transformers either, so it is not kept up."""
    recurrent: Tensor
    """`[B, HV, K, V]`"""
    starts: Tensor

    @classmethod
    def zeros(cls, net: Any, x: Tensor) -> "States":
        conv, recurrent = _shapes(net, len(x))
        rows = x.new_zeros(*recurrent[:2], recurrent[3], recurrent[2], dtype=torch.float32)
        return cls(x.new_zeros(conv), rows.mT, _starts(x))

    @classmethod
    def advanced_in(cls, stock: Any, net: Any, x: Tensor) -> "States":
        """Those of a stock cache layer, which from now on counts the tokens of `x [B, S, hidden]` as seen."""
        if not stock.is_conv_states_initialized[0]:
            empty = cls.zeros(net, x)
            stock.lazy_initialization(conv_states=empty.conv, recurrent_states=empty.recurrent)
        elif not stock.has_previous_state[0]:
            stock.conv_states[0].zero_()
            stock.recurrent_states[0].zero_()
        if not torch.compiler.is_compiling():  # Beams and the stock layer leave it the other way round.
            stock.recurrent_states[0] = _by_columns(stock.recurrent_states[0])
        stock.has_previous_state[0] = True
        if hasattr(stock, _COUNT):
            getattr(stock, _COUNT).add_(x.shape[1])
        return cls(stock.conv_states[0], stock.recurrent_states[0], _starts(x))


def _shapes(net: Any, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (sequences, net.conv_dim, net.conv_kernel_size), (sequences, net.num_v_heads, net.head_k_dim, net.head_v_dim)


def _starts(x: Tensor) -> Tensor:
    return torch.arange(0, (len(x) + 1) * x.shape[1], x.shape[1], device=x.device)


def _by_columns(state: Tensor) -> Tensor:
    return state if state.stride(-2) == 1 else state.mT.contiguous().mT


def fits(stock: Any, net: Any, sequences: int) -> bool:
    """It is a plain cache layer that keeps no past, and is new or has the states of this many sequences."""
    if type(stock) is not LinearAttentionLayer or stock.record_past:
        return False
    shapes = tuple(None if each[0] is None else each[0].shape for each in (stock.conv_states, stock.recurrent_states))
    return shapes in ((None, None), _shapes(net, sequences))


def layer_in(cache: Any, net: Any, sequences: int) -> Any:
    """None if only the stock code can deal with this cache."""
    is_known = type(cache) in (DynamicCache, StaticCache) and not cache.offloading and net.layer_idx < len(cache.layers)
    return cache.layers[net.layer_idx] if is_known and fits(cache.layers[net.layer_idx], net, sequences) else None


class HeldStates:
    """A stock cache layer whose states a recorded step changes in place."""

    def __init__(self, stock: Any, counters: Counters) -> None:
        self._stock = stock
        conv = stock.conv_states[0] = _by_columns(stock.conv_states[0])
        recurrent = stock.recurrent_states[0] = _by_columns(stock.recurrent_states[0])
        self.step_cache = States(conv, recurrent, torch.arange(len(conv) + 1, device=conv.device))
        self._count = counters.new(getattr(stock, _COUNT))[0] if hasattr(stock, _COUNT) else None
        if self._count is not None:
            setattr(stock, _COUNT, self._count)

    def advance(self) -> None:
        """The step and the counters have done it all."""

    def is_shown_by(self, stock: Any) -> bool:
        return (
            stock is self._stock
            and stock.conv_states[0] is self.step_cache.conv
            and stock.recurrent_states[0] is self.step_cache.recurrent
            and getattr(stock, _COUNT, None) is self._count
            and stock.has_previous_state[0]
            and not stock.record_past
        )
