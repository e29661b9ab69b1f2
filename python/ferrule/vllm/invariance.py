"""Makes Ferrule's ops batch-invariant when vLLM is asked to be."""

from typing import Any

from vllm import envs, forward_context
from vllm.platforms import current_platform

from ferrule.runtime.backends import set_batch_invariant
from ferrule.vllm.hooks import check_uses, wrap

_HOOK = "set_additional_forward_context"


def _begin_step(original: Any, *arguments: Any, **named: Any) -> Any:
    # The setting is the calling thread's. It stays on, since the logits are computed after the forward context ends.
    set_batch_invariant(True)
    return original(*arguments, **named)


def install() -> None:
    if envs.VLLM_BATCH_INVARIANT:
        check_uses(forward_context.set_forward_context, _HOOK)
        wrap(type(current_platform), _HOOK, _begin_step)
