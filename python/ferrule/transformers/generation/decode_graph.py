"""A decode step over fixed buffers: recorded once from the model's own `forward`, and then replayed."""

import functools
from collections.abc import Callable
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferrule.runtime.recording import Recording
from ferrule.runtime.tracing import Untraced
from ferrule.transformers.generation.chunk_graph import HIDDEN_INPUT, ChunkGraph
from ferrule.transformers.generation.confirmation import check_logits
from ferrule.transformers.generation.held_cache import HeldCache
from ferrule.transformers.generation.recorded_step import exposes_cache, record_step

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
        spare = self._mask_width(length + steps) - length - 1
        self._live_mask = None
        if counts_tokens:
            mask = ids.new_ones(len(ids), length + 1) if mask is None else mask
            self._live_mask = self._inputs["attention_mask"] = pad(mask, (0, spare))
        elif mask is not None:
            self._inputs["attention_mask"] = pad(mask.bool(), (0, spare), value=True) if _hides(mask) else None

        self._chunks: dict[tuple[int, bool, bool], ChunkGraph] = {}
        self._confirmed_chunks: set[ChunkGraph] = set()
        self.prompt_sizes: dict[int, Literal["seen", "confirmed", "refused"]] = {}

        self.recording, self.outputs = record_step(modules, self._inputs, self.cache.view.recording(), counts_tokens)
        self.input_ids, self.logits = self._inputs["input_ids"], self.outputs.logits[:, -1]
        """Each step overwrites the logits."""
        varying = [self.cache.counters, *(self._inputs[name] for name in self._given), self._live_mask]
        self.recording.optimize(inputs=[each for each in varying if each is not None], outputs=[self.logits])
        self._confirm(model, inputs)
        self.cache.view.forget_buffers()

    def _mask_width(self, default: int) -> int:
        return max((place.first + place.capacity for place in self.cache.clock.places), default=default)

    @property
    def needs_no_host(self) -> bool:
        return self._live_mask is None and self.input_ids.device == self.logits.device

    @property
    def takes_chunks(self) -> bool:
        """Whether steps of several tokens can be recorded over its cache, and be undone."""
        is_plain = (
            self._given <= {"input_ids", "position_ids", HIDDEN_INPUT} and self._inputs.get("attention_mask") is None
        )
        has_one_run = self.cache.recurrent_layers == 0 or len(self.input_ids) == 1
        return self.can_be_kept and is_plain and has_one_run and self.cache.can_roll_back

    def _confirm(self, model: Any, inputs: dict[str, Any]) -> None:
        """Code that takes the cache's capacity for its length is most wrong in the first step, so that is compared.

        A step that only Ferrule's ops make needs no check, and one whose cache only they read needs one in all.
        """
        foreign = set(self.recording.foreign_ops)
        is_exposed = exposes_cache(self.recording, self.cache.buffers)
        is_general = not (is_exposed or self._live_mask is not None or self.cache.clock.is_compared)
        self.can_be_kept = is_general and self.cache.can_be_kept and not self.recording.has_read_values
        if is_exposed:
            self.cache.prepare_for_other_readers()
        known, signature = _confirmed.setdefault(model, set()), hash(tuple(self.recording.ops))
        if not is_exposed and (not foreign or signature in known):
            return
        step = functools.partial(self._call_model, model, inputs)
        with Untraced():
            expected = step()
            self.cache.without_trace(lambda _: self.recording.replay())
            check_logits(model, self.outputs.logits, expected, step)
        known.add(signature)

    def _call_model(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return self.cache.without_trace(
            lambda cache: model(**inputs | {self._cache_name: cache}, return_dict=True).logits
        )

    def start_again(self, inputs: dict[str, Any], length: int, steps: int) -> bool:
        """For the first step of another call, on a model that has not changed. False if the graph does not suit it."""
        cache, mask, held_mask = (
            inputs[self._cache_name],
            inputs.get("attention_mask"),
            self._inputs.get("attention_mask"),
        )
        if not (self.takes(inputs | {self._cache_name: self.cache.step_cache}) and self.cache.can_hold(cache)):
            return False
        if held_mask is None and _hides(mask):
            return False
        # The recorded masks are fixed parts of this one.
        firsts = [length - filled for filled in self.cache.fills_of(cache)]
        if held_mask is not None and (firsts != self._firsts or not firsts):
            return False
        grows_now = self.cache.must_grow_for(cache, steps)
        if not self._hold(lambda: self.cache.hold(cache, length, steps, _positions(inputs)), grows_now, steps):
            return False
        if held_mask is not None:
            self._inputs["attention_mask"].fill_(True)[:, : length + 1] = True if mask is None else mask
        for name in self._given:
            self._inputs[name].copy_(inputs[name])
        return True

    def start_new(self, cache: Any, steps: int, positions: Tensor) -> bool:
        """For a prompt, with an empty cache. If it fails, the cache is still empty."""
        layers, grows_now = cache.layers, self.cache.must_grow_for(None, steps)
        if self._hold(lambda: self.cache.hold_new(cache, steps, positions), grows_now, steps):
            return True
        cache.layers = layers
        return False

    def let_go(self, is_cache_wanted: bool) -> bool:
        """Before the graph is kept. False if it would hold too much memory."""
        self.cache.let_go(is_cache_wanted)
        return self.cache.is_small or (self._hold(self.cache.shrink, True, 0) and self.cache.is_small)

    @property
    def _recordings(self) -> list[Recording]:
        return [self.recording, *(chunk.recording for chunk in self._chunks.values())]

    def _hold(self, change: Callable[[], None], moves_buffers: bool, steps: int) -> bool:
        """After False, the recordings are of no more use."""
        if not self.can_be_kept:
            return False
        self.steps_left = steps
        for recording in self._recordings:
            recording.run_setup_again()  # Weights and the mask may hold other values now.
        if not moves_buffers:
            change()
            return True
        self.can_be_kept, mask = False, self._inputs.get("attention_mask")
        masks = [] if mask is None else [mask]
        # They let go of the old buffers first, so that only one layer is in memory twice.
        places = [recording.release([*self.cache.buffers, *masks]) for recording in self._recordings]
        change()
        if mask is not None:
            masks = [mask.new_ones(len(mask), self._mask_width(0))]
            self._inputs["attention_mask"] = masks[0]
        moved = zip(self._recordings, places, strict=True)
        self.can_be_kept = all(recording.move_caches(old, [*self.cache.buffers, *masks]) for recording, old in moved)
        return self.can_be_kept

    def chunk(self, model: Any, size: int, *, only_last: bool = False, with_hidden: bool = False) -> ChunkGraph:
        key = size, only_last, with_hidden
        if key not in self._chunks:
            options = {"only_last": only_last, "with_hidden": with_hidden}
            self._chunks[key] = ChunkGraph(model, self.cache, self._inputs, self._cache_name, size, **options)
        return self._chunks[key]

    def confirmed_chunk(self, model: Any, size: int, ids: Tensor, *, with_hidden: bool) -> ChunkGraph:
        """A new one must give the logits of a single step for the first of these tokens, and for the second."""
        chunk = self.chunk(model, size, with_hidden=with_hidden)
        if chunk not in self._confirmed_chunks:
            self.cache.save_states()
            with Untraced():
                got = chunk.run(ids)
                self.cache.restore_states()
                expected = []
                for token in ids[:, :2].split(1, 1):
                    self.launch({"input_ids": token})
                    self.cache.counters.add_(1)
                    expected.append(self.logits.clone())
            self.cache.counters.sub_(len(expected))
            self.cache.restore_states()
            step = functools.partial(self._call_model, model, self._inputs | {"input_ids": ids[:, :1]})
            with Untraced():
                check_logits(model, got[:, :2], torch.stack(expected, 1), step)
            self._confirmed_chunks.add(chunk)
        return chunk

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
        self.recording.replay()

    def count(self, steps: int) -> None:
        """Steps that the counters already show."""
        self.cache.clock.on_host += steps
        self.steps_left -= steps

    def advance(self, steps: int) -> None:
        self.cache.counters.add_(steps)
        self.count(steps)


def _positions(inputs: dict[str, Any]) -> Tensor:
    return inputs["input_ids"][:0] if inputs.get("position_ids") is None else inputs["position_ids"]


def _hides(mask: Tensor | None) -> bool:
    return mask is not None and not mask.all()
