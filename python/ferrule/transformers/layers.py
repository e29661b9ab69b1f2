"""Decoder layers that add the attention's result to the residual inside the norm that follows."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from ferrule.transformers.modules.norms import add_and_norm


class FusedLayer(nn.Module):
    """Comes before a stock layer's class in a subclass of it, so the layer keeps its name, type and attributes."""

    stock_class: type[nn.Module]
    defaults: dict[str, Any]
    """The stock `forward`'s parameters after the hidden states. Releases of Transformers differ in them."""
    cache_name: str
    norms_branches: bool
    """As in Gemma, the attention's and the MLP's results have norms of their own."""

    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module
    pre_feedforward_layernorm: nn.Module
    post_feedforward_layernorm: nn.Module
    self_attn: nn.Module
    linear_attn: nn.Module
    mlp: nn.Module

    @property
    def token_mixer(self) -> Any:
        return self._modules.get("linear_attn") or self._modules.get("self_attn")

    def forward(self, hidden_states: Tensor, *positional: Any, **named: Any) -> Any:
        if "past_key_values" in named and self.cache_name != "past_key_values":  # A spelling that only it translates.
            return self.stock_class.forward(self, hidden_states, *positional, **named)
        options = {**self.defaults, **dict(zip(self.defaults, positional, strict=False)), **named}
        result, residual = self.branches(self.input_layernorm(hidden_states), hidden_states, options)
        return residual + result

    def branches(self, normed: Tensor, residual: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """All between the first norm and the last sum: the MLP's result, and the residual that it is to join."""
        mixed = self._mix_tokens(normed, options)
        if self.norms_branches:
            normed, residual = add_and_norm(
                self.pre_feedforward_layernorm, self.post_attention_layernorm(mixed), residual
            )
            return self.post_feedforward_layernorm(self.mlp(normed)), residual
        normed, residual = add_and_norm(self.post_attention_layernorm, mixed, residual)
        result = self.mlp(normed)
        return result[0] if isinstance(result, tuple) else result, residual

    def _mix_tokens(self, hidden_states: Tensor, options: dict[str, Any]) -> Tensor:
        if "linear_attn" not in self._modules:
            return self.self_attn(hidden_states=hidden_states, **options)[0]
        extra = {name: value for name, value in options.items() if name not in self.defaults}
        extra["cache" if self.cache_name == "cache" else "cache_params"] = options[self.cache_name]
        return self.linear_attn(hidden_states=hidden_states, attention_mask=options.get("attention_mask"), **extra)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_layer, (self.stock_class, self.norms_branches), self.__getstate__()


@functools.cache
def _fused_class(stock_class: Any, norms_branches: bool) -> type[FusedLayer]:
    parameters = list(inspect.signature(stock_class.forward).parameters.values())[2:]
    defaults = {p.name: None if p.default is p.empty else p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    attributes = {
        "stock_class": stock_class,
        "defaults": defaults,
        "cache_name": "cache" if "cache" in defaults else "past_key_values",
        "norms_branches": norms_branches,
        "__module__": __name__,
    }
    return type(stock_class.__name__, (FusedLayer, stock_class), attributes)


def new_layer(stock_class: Any, norms_branches: bool) -> FusedLayer:
    """Stored pickles name this function."""
    return object.__new__(_fused_class(stock_class, norms_branches))


def fuse_layer(layer: Any, norms_branches: bool) -> None:
    layer.__class__ = _fused_class(layer.__class__, norms_branches)
