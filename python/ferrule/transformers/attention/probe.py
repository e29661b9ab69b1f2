"""Takes the place of a module's cache, mask and attention function, to see what its code gives them."""

import inspect
from typing import Any

from torch import Tensor

from ferrule.transformers.private import CACHE_NAMES
from ferrule.transformers.recognise.probe import Probe, require

SHARED_HEADS = "shared_kv_states"
"""The argument in which layers hand their keys and values on to later ones, as in Gemma 4."""
_BESIDE_MASK = "ferrule_probe"


class _SharedHeads:
    read: str | None = None
    written: str | None = None

    def __init__(self, spy: "AttentionProbe") -> None:
        self._spy = spy

    def __getitem__(self, name: str) -> tuple[Tensor, ...]:
        require(self.read is None and type(name) is str and not hasattr(self._spy, "held"))
        self.read = name
        return self._spy.hold((2, 1, 0, 8), (2, 1, 0, 8))

    def __setitem__(self, name: str, heads: tuple[Tensor, Tensor]) -> None:
        require(self.written is None and type(name) is str and type(heads) is tuple)
        self.written, self.heads = name, heads


class AttentionProbe:
    """As a mask it is no tensor, so code that computes with the mask fails."""

    new: tuple[Tensor, ...] = ()
    held: tuple[Tensor, ...]
    heads: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]
    result: Tensor
    returned: tuple[Any, ...]
    passed_on: dict[str, Any]
    """More arguments, for the module to hand to its attention function."""

    def __init__(self, probe: Probe, layer_index: int) -> None:
        self._probe, self._layer_index, self.shared = probe, layer_index, _SharedHeads(self)
        self.passed_on = {}

    def go_beside_mask(self) -> None:
        """For a module that makes a mask of its own. That then counts among the options."""
        self.passed_on = {_BESIDE_MASK: self}

    @staticmethod
    def among(mask: Any, named: dict[str, Any]) -> "AttentionProbe | None":
        """In an attention function's arguments."""
        if _BESIDE_MASK in named:
            named["mask"] = mask
            return named.pop(_BESIDE_MASK)
        return mask if isinstance(mask, AttentionProbe) else None

    def update(self, keys: Tensor, values: Tensor, layer_index: int, *arguments: Any, **named: Any) -> Any:
        require(layer_index == self._layer_index and not hasattr(self, "held"))
        self.new = keys.clone(), values.clone()
        return self.hold(keys.shape, values.shape)

    def hold(self, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Random keys and values of five tokens."""
        self.held = tuple(self._random(*shape[:2], 5, shape[3]) for shape in shapes)
        return tuple(each.clone() for each in self.held)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        require(not hasattr(self, "heads"))
        self.heads, self.options = (q, keys, values), options
        self.result = self._random(len(q), q.shape[2], q.shape[1], (values if self.new else q).shape[3])
        return self.result.clone()

    def _random(self, *shape: int) -> Tensor:
        return self._probe.unchecked(self._probe.random, *shape)

    def run(
        self, ops: tuple[str, ...], twin: Any, x: Tensor, embeddings: Any, **optional: Any
    ) -> tuple[Tensor, tuple[str, ...]]:
        """The module's result, and the names of its parameters. It gets those `optional` arguments that it takes."""
        names = parameter_names(twin.forward)
        optional["position_embeddings"] = embeddings
        given = {"hidden_states": x, "attention_mask": self} | {
            name: optional[name] for name in optional.keys() & names
        }
        given[next(name for name in CACHE_NAMES if name in names)] = self
        # Any other input may change what it computes.
        require(set(names) - {"position_ids", "cache_position", "use_cache"} == given.keys())
        self.returned = self._probe.run(ops, twin.forward, **dict.fromkeys(names) | given | self.passed_on)
        return self.returned[0], names


def parameter_names(function: Any) -> tuple[str, ...]:
    return tuple(name for name, each in inspect.signature(function).parameters.items() if each.kind != each.VAR_KEYWORD)


def named_arguments(names: tuple[str, ...], positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """The hidden states, the rotary embeddings, the mask, the cache, and what goes on to the attention function."""
    rest = dict(zip(names, positional, strict=False)) | named
    # No assignment expression in the generator, which PyTorch 2.11 cannot compile.
    caches = [rest.pop(name, None) for name in CACHE_NAMES]
    cache = next((each for each in caches if each is not None), None)
    x, embeddings, mask = (rest.pop(name, None) for name in ("hidden_states", "position_embeddings", "attention_mask"))
    return x, embeddings, mask, cache, rest
