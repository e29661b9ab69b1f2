"""Records a model's own `forward` over a held cache, and checks the recording against the model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import get_ident
from typing import Any

from torch import Tensor

from ferrule.runtime.recording import NotRecordableError, Recording, record_forward
from ferrule.transformers.attention.step_cache import LengthRanges
from ferrule.transformers.generation.snapshot import Snapshot

_RANDOM_OPS = ("aten.bernoulli", "aten.native_dropout", "aten.rand", "aten.normal", "aten.uniform")
# These know the cache's length.
_CACHE_OPS = {"aten.index_copy_", "attention", "rope_write_cache", "mla_decode", "mla_write_cache"}


def record_step(
    modules: list[Any], inputs: dict[str, Any], scope: AbstractContextManager[Any], counts_tokens: bool = False
) -> tuple[Recording, Any]:
    """The model is the first of `modules`. Gives its outputs too."""
    before = Snapshot([each for module in modules for each in (vars(module), module._buffers)])
    try:
        with record_forward() as recording, LengthRanges() if counts_tokens else nullcontext(), scope:
            outputs = modules[0](**inputs, return_dict=True)
    finally:
        change = next((name for name, *_ in before.undo() if name not in ("_form", "_bindings")), None)
    if change is not None:
        raise NotRecordableError(f"each step changes the attribute {change!r} of a module")
    if random := next((name for name in recording.ops if name.startswith(_RANDOM_OPS)), None):
        raise NotRecordableError(f"each step draws random numbers in {random}; is the model in training mode?")
    return recording, outputs


def exposes_cache(recording: Recording, buffers: list[Tensor]) -> bool:
    """Whether an op that does not know their length reads them. Of a fused op, only the epilogue may."""
    return any(name.rpartition("+")[2] not in _CACHE_OPS for buffer in buffers for name in recording.reads(buffer))


@contextmanager
def last_hidden_states(model: Any) -> Iterator[list[Tensor]]:
    """Collects what the model's decoder gives in each of this thread's calls."""
    states: list[Tensor] = []
    thread = get_ident()

    def keep(module: Any, arguments: Any, outputs: Any) -> None:
        if get_ident() == thread:
            states.append(outputs[0])

    with model.get_decoder().register_forward_hook(keep):
        yield states
