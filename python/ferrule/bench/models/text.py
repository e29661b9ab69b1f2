"""Reads only as much of a text as its first tokens need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

FIRST_READ = 8192  # Characters: several times the longest token.


@contextmanager
def open_text(path: str, option: str = "--text") -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{option} {path} must be UTF-8: {error.reason}") from None


def read_tokens(source: TextIO, tokenizer: Any, count: int) -> tuple[str, list[int], bool]:
    """The text that was read, its first `count` ids, and whether it is the whole text."""
    text = ""
    earlier: list[int] = []
    while True:
        wanted = max(len(text), FIRST_READ)
        part = source.read(wanted)
        text += part.encode("utf-8", "replace").decode()  # Arguments and standard input keep bytes that are not UTF-8.
        ids = tokenizer(text, verbose=False)["input_ids"]
        # A cut changes the tokens near it. Those that twice as much text leaves alone are settled.
        if len(part) < wanted or (len(earlier) > count and earlier[:count] == ids[:count]):
            return text, ids[:count], len(part) < wanted
        earlier = ids
