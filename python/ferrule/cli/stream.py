"""Prints a model's answer as it comes."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch

import ferrule
from ferrule.cli.terminal import printable

# The prompt, its prefill and a decode step. Tracing them all would slow a small model down.
_TRACED_PUTS = 3


class Stream:
    """A streamer for `generate`: prints the text as it comes, and notes the times and the kernels."""

    def __init__(
        self, tokenizer: Any, ends: Collection[int], tracing: ExitStack, prints: bool, stops: Sequence[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._ends = ends
        self._tracing = tracing
        self.calls = tracing.enter_context(ferrule.trace())
        self._prints = prints
        self._shown: list[int] = []  # A token's text can depend on the one before it.
        self._pending: list[int] = []
        self._stops = stops
        self._held = ""  # It may turn out to start a stop string.
        self.met_stop = False
        self.text = ""
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == _TRACED_PUTS:
            self._tracing.close()
        if len(self.times) == 1:
            self._shown = ids.flatten().tolist()
        else:
            self._pending += [index for index in ids.flatten().tolist() if index not in self._ends]
            self._flush(is_last=False)

    def end(self) -> None:
        self._flush(is_last=True)

    def _flush(self, is_last: bool) -> None:
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True) for ids in (self._shown, self._shown + self._pending)
        )
        new = after[len(before) :]
        if not is_last and (not new or after.endswith("\ufffd")):  # Part of a character.
            return
        self._shown, self._pending = self._pending, []
        new = self._before_stop(self._held + new, is_last)
        self.text += new
        if self._prints:
            print(printable(new), end="", flush=True)

    def _before_stop(self, text: str, is_last: bool) -> str:
        if self.met_stop:
            return ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.met_stop = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def has_stopped(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """A stopping criterion for `generate`."""
        return torch.full((len(ids),), self.met_stop, device=ids.device)
