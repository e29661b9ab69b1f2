"""The turns of a chat, with the model's cache kept between them."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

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


class Conversation:
    """A template may write an earlier answer otherwise than it came, as without its thinking. The cache then goes back.

    One that cannot be cropped goes back to a copy from before the answer.
    """

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._messages: list[dict[str, str]] = []
        self._pasts: list[_Past] = []
        self._cache_name = "past_key_values"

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

    def _read_up_to(self, past: _Past | None, tokens: list[int]) -> _Past:
        model, done = self._answerer.model, len(past.tokens) if past else 0
        ids = torch.tensor([tokens[done:]], device=model.device)
        output = model.base_model(ids, use_cache=True, **({self._cache_name: past.cache} if past else {}))
        return _Past(tokens, self._cache_in(output))

    def _cache_in(self, output: Any) -> Any:
        self._cache_name = "cache_params" if "cache_params" in output else self._cache_name
        return output.get(self._cache_name, output.get("past_key_values"))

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
        if len(asked) > cached and not (past and _can_crop(past.cache)):
            past = self._read_up_to(past, asked)
        if past and not _can_crop(past.cache):
            copies = [copy.deepcopy(past)]
        report, output = answerer.answer(prompt, cached, **({self._cache_name: past.cache} if past else {}))
        cache = past.cache if past else self._cache_in(output)
        self._messages = [*messages, {"role": "assistant", "content": report["text"]}]
        self._pasts = [_Past(output.sequences[0, :-1].tolist(), cache), *copies] if cache is not None else []
        return report
