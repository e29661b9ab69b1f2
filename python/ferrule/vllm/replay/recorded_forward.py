"""One recording of a model's `forward`, for one shape of its inputs.

vLLM compiles such a model once and drops the guards, so its `forward` may depend on nothing but its arguments.
Attention reads the step's metadata inside vLLM's custom ops. A replay calls those anew, unless attention.py has taken
them into the recording.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context

from ferrule.runtime.recording import NotRecordableError, record_forward
from ferrule.runtime.result_shapes import tensors_in
from ferrule.transformers.generation.snapshot import Snapshot
from ferrule.vllm.replay.attention import RecordedAttention

# Other ops, such as c10d's, may work on after they return.
_NAMESPACES = ("aten.", "vllm.", "vllm_ir.", "_C.")


def _refuse_metadata(context: ForwardContext) -> None:
    raise NotRecordableError("the model reads the step's attention metadata outside a custom op")


class _ContextWithoutStep(ForwardContext):
    attn_metadata = slot_mapping = property(_refuse_metadata)


class _Calls(TorchFunctionMode):
    def __init__(self, attention: RecordedAttention) -> None:
        self._attention = attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A kernel that is launched with addresses, such as Triton's, would run now and be missing from the replays.
        if func is Tensor.data_ptr:
            raise NotRecordableError("the model takes a tensor's address")
        return self._attention.call(func, args, kwargs or {})


def _clones(values: Any) -> Any:
    if isinstance(values, tuple | list):
        return type(values)(map(_clones, values))
    return values.clone() if isinstance(values, Tensor) else values


class RecordedForward:
    def __init__(self, model: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Runs nothing, and raises if the model cannot be replayed."""
        arguments, named = _clones(arguments), {name: _clones(value) for name, value in named.items()}
        attention = RecordedAttention()
        self._inputs = tensors_in((*arguments, *named.values(), attention.buffers))
        context = copy.copy(get_forward_context())
        context.is_padding = None  # The CPU pads no batch.
        context.__class__ = _ContextWithoutStep
        snapshot = Snapshot.of(list(model.modules()))
        try:
            with (
                override_forward_context(context),
                torch.compiler.set_stance("force_eager"),
                record_forward() as self._recording,
                _Calls(attention),
            ):
                self._results = model.forward(*arguments, **named)
        finally:
            changes = list(snapshot.undo())
        if changes:
            raise NotRecordableError(f"the model changes its attribute {changes[0][0]}")
        if not isinstance(self._results, Tensor | tuple | list):
            raise NotRecordableError(f"the model returns {type(self._results).__name__}")
        self._recording.optimize_without_constants(tensors_in([self._results]))
        if unknown := [name for name in self._recording.foreign_ops if not name.startswith(_NAMESPACES)]:
            raise NotRecordableError(f"the model calls {unknown[0]}")
        self.nbytes = self._recording.buffer_bytes

    def __call__(self, inputs: list[Tensor]) -> Any:
        """`inputs` are the tensors among the arguments, and then those of the step's attention."""
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer.copy_(given)
        self._recording.replay()
        return _clones(self._results)  # vLLM may keep them past the next step.
