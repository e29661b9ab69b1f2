"""A decode step over fixed buffers: recorded once from the model's own `forward`, and then replayed."""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferrule.runtime.recording import NotRecordableError, record_forward
from ferrule.runtime.tracing import Untraced
from ferrule.transformers.attention.step_cache import LengthRanges
from ferrule.transformers.generation.held_cache import HeldCache
from ferrule.transformers.generation.held_layers import grows, tokens_kept
from ferrule.transformers.generation.snapshot import Snapshot
from ferrule.transformers.packed_methods import is_quantized

_RANDOM_OPS = ("aten.bernoulli", "aten.native_dropout", "aten.rand", "aten.normal", "aten.uniform")
# These know the cache's length.
_CACHE_OPS = {"aten.index_copy_", "attention", "rope_write_cache", "mla_decode", "mla_write_cache"}
# Of the logits. Rounding of activations to 8 or 16 bits magnifies the slightest difference between two kernels.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05

_confirmed: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


class DecodeGraph:
    """Serves `steps` steps, the first of which has these inputs."""

    def __init__(
        self, modules: list[Any], inputs: dict[str, Any], cache_name: str, length: int, steps: int, counts_tokens: bool
    ) -> None:
        """The model is the first of `modules`.

        `counts_tokens` suits one that finds positions by itself, from the cache's length or from the mask. It then gets
        a mask even if that hides nothing, and the tokens to come are hidden in it.
        """
        self.steps_left, model, self._cache_name = steps, modules[0], cache_name
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        self.cache = HeldCache(modules, inputs[cache_name], length, steps, ids, _positions(inputs))
        self._inputs = {name: each.clone() if isinstance(each, Tensor) else each for name, each in inputs.items()}
        self._inputs[cache_name] = self.cache.step_cache
        self._given = {name for name, each in inputs.items() if isinstance(each, Tensor) and name != "attention_mask"}
        if "position_ids" in self._given:
            self._inputs["position_ids"] = self.cache.positions
        self._firsts = [place.first for place in self.cache.clock.places]
        spare = (
            max((place.first + place.capacity for place in self.cache.clock.places), default=length + steps)
            - length
            - 1
        )
        self._live_mask = None
        if counts_tokens:
            mask = ids.new_ones(len(ids), length + 1) if mask is None else mask
            self._live_mask = self._inputs["attention_mask"] = pad(mask, (0, spare))
        elif mask is not None:
            self._inputs["attention_mask"] = pad(mask.bool(), (0, spare), value=True) if _hides(mask) else None

        self._record(modules)
        varying = [self.cache.counters, *(self._inputs[name] for name in self._given), self._live_mask]
        self._recording.optimize(inputs=[each for each in varying if each is not None], outputs=[self.outputs.logits])
        self._confirm(model, inputs, cache_name)

    def _record(self, modules: list[Any]) -> None:
        before = Snapshot([each for module in modules for each in (vars(module), module._buffers)])
        try:
            with record_forward() as self._recording, LengthRanges() if self._live_mask is not None else nullcontext():
                self.cache.begin_recording()
                self.outputs = modules[0](**self._inputs, return_dict=True)
                self.cache.end_recording()
        finally:
            change = next((name for name, *_ in before.undo() if name not in ("_form", "_bindings")), None)
        if change is not None:
            raise NotRecordableError(f"each step changes the attribute {change!r} of a module")
        if random := next((name for name in self._recording.ops if name.startswith(_RANDOM_OPS)), None):
            raise NotRecordableError(f"each step draws random numbers in {random}; is the model in training mode?")

    def _confirm(self, model: Any, inputs: dict[str, Any], cache_name: str) -> None:
        """Code that takes the cache's capacity for its length is most wrong in the first step, so that is compared.

        A step that only Ferrule's ops make needs no check, and one whose cache only they read needs one in all.
        """
        foreign = set(self._recording.foreign_ops)
        readers = {name for buffer in self.cache.buffers for name in self._recording.reads(buffer)}
        is_exposed = not readers <= _CACHE_OPS
        is_general = not (is_exposed or self._live_mask is not None or self.cache.clock.is_compared)
        self.can_be_kept = is_general and self.cache.can_be_kept and not self._recording.has_read_values
        if is_exposed:
            self.cache.prepare_for_other_readers()
        known, signature = _confirmed.setdefault(model, set()), hash(tuple(self._recording.ops))
        if not is_exposed and (not foreign or signature in known):
            return
        with Untraced():
            expected = self.cache.without_trace(
                lambda cache: model(**inputs | {cache_name: cache}, return_dict=True).logits
            )
            self.cache.without_trace(lambda _: self._recording.replay())
        is_exact = expected.dtype == torch.float32 and not is_quantized(model)
        error = _relative_error(self.outputs.logits, expected)
        if not error <= (_EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE):
            raise NotRecordableError(f"the recorded step's logits differ from the model's by {error:.2g} of their size")
        known.add(signature)

    def start_again(self, inputs: dict[str, Any], length: int, steps: int) -> bool:
        """For the first step of another call, on a model that has not changed. False if the graph does not suit it."""
        cache, mask, held_mask = (
            inputs[self._cache_name],
            inputs.get("attention_mask"),
            self._inputs.get("attention_mask"),
        )
        if not (self.takes(inputs | {self._cache_name: self.cache.step_cache}) and self.cache.can_hold(cache, steps)):
            return False
        if held_mask is None and _hides(mask):
            return False
        # The recorded masks are fixed parts of this one.
        firsts = sorted({length - tokens_kept(layer) for layer in cache.layers if grows(layer)})
        if held_mask is not None and (firsts != sorted(self._firsts) or length + steps > held_mask.shape[1]):
            return False
        if held_mask is not None:
            held_mask.fill_(True)[:, : length + 1] = True if mask is None else mask
        self.cache.hold(cache, length, steps, _positions(inputs))
        for name in self._given:
            self._inputs[name].copy_(inputs[name])
        self.steps_left = steps
        self._recording.run_setup_again()  # Weights and the mask may hold other values now.
        return True

    def takes(self, inputs: dict[str, Any]) -> bool:
        """Whether the inputs of a later step differ from the first's only in what their tensors hold."""
        for name in (inputs.keys() | self._inputs.keys()) - {"attention_mask"}:
            new, old = inputs.get(name), self._inputs.get(name)
            if isinstance(old, Tensor) != isinstance(new, Tensor):
                return False
            if not (new.shape == old.shape if isinstance(old, Tensor) else new is old or new == old):  # type: ignore[union-attr]
                return False
        return True

    def launch(self, inputs: dict[str, Any]) -> None:
        """Positions advance by themselves if they are left out."""
        for name in self._given & inputs.keys():
            self._inputs[name].copy_(inputs[name])
        if self._live_mask is not None:
            self._live_mask[:, self.cache.clock.on_host] = 1
        self._recording.replay()

    def finish(self) -> Tensor:
        """Counts the launched step. The next one overwrites the logits."""
        self.cache.advance()
        self.steps_left -= 1
        return self.outputs.logits[:, -1]


def _positions(inputs: dict[str, Any]) -> Tensor:
    return inputs["input_ids"][:0] if inputs.get("position_ids") is None else inputs["position_ids"]


def _hides(mask: Tensor | None) -> bool:
    return mask is not None and not mask.all()


def _relative_error(got: Tensor, expected: Tensor) -> float:
    """A model may hide tokens with -inf or the least float."""
    got, expected = got.float(), expected.float()
    counts = expected > -1e4
    return float(((got - expected)[counts].norm() / expected[counts].norm().clamp(min=1e-30)).nan_to_num(torch.inf))
