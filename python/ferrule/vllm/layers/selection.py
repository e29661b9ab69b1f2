"""Offers an attention back end when vLLM's platform chooses one."""

from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import register_backend

from ferrule.vllm.defaults import slower_reason
from ferrule.vllm.hooks import wrap
from ferrule.vllm.layers.replacement import say_why


def offer(part: str, backend: Any, kind: tuple[bool, bool], unsupported: Callable[[Any], list[str]]) -> None:
    """`kind` is the selector's `use_mla` and `use_sparse`, and `unsupported` gives the reasons against a selector.

    An entry in vLLM's registry would not do: the platforms choose among fixed names, and try no second one.
    """
    name, path = backend.get_name(), f"{backend.__module__}.{backend.__qualname__}"

    def choose(original: Any, selected_backend: Any, attn_selector_config: Any, *arguments: Any, **named: Any) -> str:
        def leave(selected: Any, reason: str | None = None) -> str:
            theirs = original(selected, attn_selector_config, *arguments, **named)
            if reason is not None:
                say_why(part, reason)
            return theirs

        if (attn_selector_config.use_mla, attn_selector_config.use_sparse) != kind:
            return leave(None if getattr(selected_backend, "name", None) == name else selected_backend)
        if selected_backend is not None and selected_backend.name != name:
            return leave(selected_backend, f"{selected_backend.name} is asked for")
        if reasons := unsupported(attn_selector_config):
            return leave(None, "; ".join(reasons))
        if selected_backend is None and (reason := slower_reason(part)):
            try:
                return leave(None, f"{reason}; --attention-backend {name} takes Ferrule's")
            except ValueError:
                pass  # vLLM has none for this model or cache.
        return path

    wrap(type(current_platform), "get_attn_backend_cls", choose)
    register_backend(name, path)
