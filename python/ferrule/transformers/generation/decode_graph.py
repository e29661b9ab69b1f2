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
from ferrule.transformers.generation.snapshot import Snapshot
from ferrule.transformers.packed_methods import is_quantized

_FIXED_INPUTS = ("input_ids", "position_ids", "attention_mask")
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
        """The model is the first of `modules`. `counts_tokens` suits a model that finds positions by itself, from the cache's length or from the mask.

        It then gets a mask even if that hides nothing, and the tokens to come are hidden in it.
        """
        self.steps_left, model = steps, modules[0]
        ids, positions, mask = (inputs.get(name) for name in _FIXED_INPUTS)
        assert ids is not None
        self.cache = HeldCache(
            modules, inputs[cache_name], length, steps, ids, ids[:0] if positions is None else positions
        )
        self._inputs = {name: each.clone() if isinstance(each, Tensor) else each for name, each in inputs.items()}
        self._inputs[cache_name] = self.cache.step_cache
        self._given = {name for name, each in inputs.items() if isinstance(each, Tensor) and name != "attention_mask"}
        if positions is not None:
            self._inputs["position_ids"] = self.cache.positions
        self._live_mask = None
        if counts_tokens:
            mask = ids.new_ones(len(ids), length + 1) if mask is None else mask
            self._live_mask = self._inputs["attention_mask"] = pad(mask, (0, steps - 1))
        elif mask is not None:
            self._inputs["attention_mask"] = None if mask.all() else pad(mask.bool(), (0, steps - 1), value=True)

        self._record(modules)
        varying = [self.cache.counters.all, *(self._inputs[name] for name in self._given), self._live_mask]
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

    def takes(self, inputs: dict[str, Any]) -> bool:
        """Whether the inputs of a later step differ from the first's only in what their tensors hold."""
        for name in (inputs.keys() | self._inputs.keys()) - {"attention_mask"}:
            new, old = inputs.get(name), self._inputs.get(name)
            if not (getattr(new, "shape", None) == old.shape if isinstance(old, Tensor) else new is old or new == old):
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


def _relative_error(got: Tensor, expected: Tensor) -> float:
    """A model may hide tokens with -inf or the least float."""
    got, expected = got.float(), expected.float()
    counts = expected > -1e4
    return float(((got - expected)[counts].norm() / expected[counts].norm().clamp(min=1e-30)).nan_to_num(torch.inf))
