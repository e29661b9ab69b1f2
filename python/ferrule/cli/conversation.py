"""The turns of a chat, with the model's cache kept between them."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ferrule.cli.answer import Answerer


@dataclass
class _Past:
    tokens: list[int]
    cache: Any


def _shared_length(one: list[int], other: list[int]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _can_crop(cache: Any) -> bool:
    """A window has dropped its older keys, and a recurrent layer has only its last state."""
    from transformers.cache_utils import DynamicLayer

    return all(type(layer) is DynamicLayer for layer in cache.layers)


def _read(model: Any, ids: list[int], cache: Any) -> tuple[Any, Any]:
    """The hidden states, and the cache after them."""
    from ferrule.transformers.private import CACHE_NAMES

    output = model.base_model(torch.tensor([ids], device=model.device), use_cache=True, **_as_argument(model, cache))
    return output[0], next((value for name, value in output.items() if name in CACHE_NAMES), None)


def _as_argument(model: Any, cache: Any) -> dict[str, Any]:
    from ferrule.transformers.private import CACHE_NAMES

    names = [name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters]
    return {} if cache is None else dict.fromkeys(names[:1], cache)


def _continues_from_states(model: Any) -> bool:
    """For more than one new token, some classes of Transformers, such as Mamba's, start from empty states."""
    _, cache = _read(model, [1, 1], None)
    if not hasattr(cache, "layers") or not _as_argument(model, cache):
        return False
    for kind in ("conv_states", "recurrent_states"):
        changed = copy.deepcopy(cache)
        states = tree_leaves([getattr(layer, kind, None) for layer in changed.layers])
        moved = [each.add_(1) for each in states if each is not None and each.is_floating_point()]
        if moved and torch.equal(*(_read(model, [1, 1], each)[0] for each in (copy.deepcopy(cache), changed))):
            return False
    return True


class Conversation:
    """A template may write an earlier answer otherwise than it came, as without its thinking. The cache then goes back.

    One that cannot be cropped goes back to a copy from before the answer.
    """

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._messages: list[dict[str, str]] = []
        self._pasts: list[_Past] = []
        with torch.inference_mode():
            self._keeps_cache = _continues_from_states(answerer.model)

    def _resume(self, prompt: list[int]) -> _Past | None:
        pasts, self._pasts = self._pasts, []  # A turn that fails leaves its cache half written.
        for past in pasts:
            shared = _shared_length(past.tokens, prompt[:-1])
            if shared == len(past.tokens):
                return past
            if shared and _can_crop(past.cache):
                past.cache.crop(shared - len(past.tokens))
                return _Past(prompt[:shared], past.cache)
        return None

    @torch.inference_mode()
    def answer(self, text: str) -> dict[str, Any]:
        answerer, messages = self._answerer, [*self._messages, {"role": "user", "content": text}]
        prompt = answerer.chat_ids(messages)
        if len(prompt) >= answerer.context:
            raise ValueError(
                f"the chat has {len(prompt)} tokens, and the context holds {answerer.context}; /clear starts anew"
            )
        past, copies = self._resume(prompt), []
        cached = len(past.tokens) if past else 0
        asked = prompt[: _shared_length(answerer.chat_ids(messages, is_asked=False), prompt[:-1])]
        if self._keeps_cache and len(asked) > cached and not (past and _can_crop(past.cache)):
            past = _Past(asked, _read(answerer.model, asked[cached:], past and past.cache)[1])
        if past and not _can_crop(past.cache):
            copies = [copy.deepcopy(past)]
        report, output = answerer.answer(prompt, cached, **_as_argument(answerer.model, past and past.cache))
        self._messages = [*messages, {"role": "assistant", "content": report["text"]}]
        self._pasts = [_Past(output.sequences[0, :-1].tolist(), past.cache), *copies] if past else []
        return report
