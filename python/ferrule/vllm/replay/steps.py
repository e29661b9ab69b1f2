"""Decides which of a model's steps are replayed, and keeps their recordings."""

import inspect
import operator
from collections import Counter
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ferrule.runtime.backends import chosen_backend, is_recording
from ferrule.runtime.result_shapes import tensors_in
from ferrule.vllm.hooks import hook, wrap
from ferrule.vllm.layers.replacement import say_why
from ferrule.vllm.replay import rope
from ferrule.vllm.replay.attention import OPS, step_tensors
from ferrule.vllm.replay.recorded_forward import RecordedForward

# With more, Python takes little of a step, and the recording's buffers would push the weights out of the caches.
MAX_TOKENS = 64
# Recording costs about what this many replays save, so a size that is seen less often is not worth it.
USES_BEFORE_RECORDING = 4
MAX_BYTES = 512 << 20
_POSITIONS = ("positions", "position_ids")  # In vLLM's own models, and in those of Transformers.
_PLAIN = (type(None), bool, int, float, str)


class _ModelState:
    """What the recordings have taken from the model, but for the values in its tensors, which they read anew."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._members: list[Any] = [module._buffers.values() for module in modules if module._buffers]
        self._members += [each.values() for module in modules for each in (module._modules, module._parameters)]
        self._objects = list(chain(*self._members))
        self._tensors = [each for each in self._objects if isinstance(each, Tensor)]
        self._settings = self._read_settings()
        self._hooks = [each for module in modules for each in (module._forward_hooks, module._forward_pre_hooks)]
        self._hooks += nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks

    def _read_settings(self) -> tuple[Any, ...]:
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return addresses, chosen_backend(), torch.get_num_threads()

    def holds(self) -> bool:
        is_whole = all(map(operator.is_, chain(*self._members), self._objects))
        return is_whole and self._settings == self._read_settings()

    def has_hooks(self) -> bool:
        return any(self._hooks)


class _Steps:
    def __init__(self, place: int, name: str) -> None:
        """Of the argument that has the tokens' positions."""
        self._place, self._name = place, name
        self._state: _ModelState | None = None
        self._uses: Counter[Any] = Counter()
        self._recordings: dict[Any, RecordedForward] = {}  # The least recently used comes first.
        self._has_failed = False

    def _key(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """None for a call that is not replayed."""
        positions = arguments[self._place] if len(arguments) > self._place else named.get(self._name)
        if self._has_failed or not isinstance(positions, Tensor) or positions.shape[-1] > MAX_TOKENS:
            return None
        context = get_forward_context() if is_forward_context_available() else None
        # Without metadata, vLLM is warming up its compiled code.
        if (
            context is None
            or not isinstance(context.attn_metadata, dict)
            or context.skip_compiled
            or context.dp_metadata is not None
        ):
            return None
        values = (*arguments, *named.values())
        if not all(isinstance(each, (Tensor, *_PLAIN)) for each in values):
            return None
        return *named, *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in values)

    def replay(self, model: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """The model's results, or None if this step is not replayed."""
        if (key := self._key(arguments, named)) is None:
            return None
        if self._state is None or not self._state.holds():
            self._state = _ModelState(model)
            self._recordings.clear()
            self._uses.clear()
        if self._state.has_hooks():
            say_why("replay", "a module has a hook")
            return None
        attention_key, attention_tensors = step_tensors()
        key += attention_key
        if (recording := self._recordings.pop(key, None) or self._record(key, model, arguments, named)) is None:
            return None
        self._recordings[key] = recording
        return recording(tensors_in((*arguments, *named.values(), attention_tensors)))

    def _record(
        self, key: Any, model: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> RecordedForward | None:
        self._uses[key] += 1
        if self._uses[key] < USES_BEFORE_RECORDING:
            return None
        del self._uses[key]
        try:
            recording = RecordedForward(model, arguments, named)
        except Exception as error:  # Nothing has run, so vLLM can still take the step.
            say_why("replay", f"{type(error).__name__}: {error}")
            self._has_failed = True
            return None
        while self._recordings and sum(each.nbytes for each in (recording, *self._recordings.values())) > MAX_BYTES:
            del self._recordings[next(iter(self._recordings))]
        return recording


_steps: WeakKeyDictionary[nn.Module, _Steps] = WeakKeyDictionary()
_wrapped: WeakSet[type] = WeakSet()


def _call(original: Any, model: nn.Module, *arguments: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling() and not is_recording() and (steps := _steps.get(model)) is not None:
        results = steps.replay(model, arguments, named)
        if results is not None:
            return results
    return original(model, *arguments, **named)


def replay_steps_of(model: nn.Module) -> None:
    """Of the outermost decoders in it that vLLM can compile."""
    is_compiled = isinstance(model, TorchCompileWithNoGuardsWrapper)
    names = list(inspect.signature(model.forward).parameters) if is_compiled else []
    if (name := next((each for each in names if each in _POSITIONS), None)) is None:
        for child in model.children():
            replay_steps_of(child)
        return
    _steps[model] = _Steps(names.index(name), name)
    if type(model) not in _wrapped:
        _wrapped.add(type(model))
        wrap(type(model), "__call__", _call)


def _load_model(original: Any, loader: Any, vllm_config: Any, model_config: Any, *arguments: Any, **named: Any) -> Any:
    model = original(loader, vllm_config, model_config, *arguments, **named)
    if vllm_config.lora_config is not None:
        say_why("replay", "LoRA adapters change from step to step")
    elif envs.VLLM_BATCH_INVARIANT:
        say_why("replay", "a replay rounds otherwise than the steps of other sizes")
    elif model_config is vllm_config.model_config:  # vLLM changes a draft model's attributes between its steps.
        replay_steps_of(model)
    return model


def install(part: str) -> None:
    for name in OPS:
        hook(attention, name)
    rope.install()
    wrap(BaseModelLoader, "load_model", _load_model)
