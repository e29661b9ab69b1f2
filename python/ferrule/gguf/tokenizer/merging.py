"""Turns text without special tokens into tokens, in llama.cpp's order of merges."""

import heapq
import re
from collections.abc import Callable, Iterator
from typing import Any

from ferrule.gguf.tokenizer.vocabulary import SPACE, Vocabulary

# A token's id, and how many bytes of the text it stands for. Bytes that no token spells have the id None.
Piece = tuple[int | None, int]


def _merge(word: str, rank_of: Callable[[str, str], float | None]) -> list[str]:
    """Joins the neighbours of the lowest rank, and the leftmost of equals, until none have a rank."""
    symbols = list(word)  # Each is kept at its first character's place, so its length leads to the next.
    before = list(range(-1, len(word)))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int) -> None:
        right = left + len(symbols[left])
        if left >= 0 and right < len(word) and (rank := rank_of(symbols[left], symbols[right])) is not None:
            heapq.heappush(queue, (rank, left, right + len(symbols[right])))

    for left in range(len(word) - 1):
        offer(left)
    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(symbols[left])
        if symbols[left] and right < end and right + len(symbols[right]) == end:
            symbols[left], symbols[right], before[end] = word[left:end], "", left
            offer(before[left])
            offer(left)
    return [symbol for symbol in symbols if symbol]


class SentencePiece:
    """Joins the neighbours whose union is the token with the highest score."""

    def __init__(self, vocabulary: Vocabulary, scores: list[float], unknown: int | None) -> None:
        self._ids, self._scores, self._unknown = vocabulary.ids, scores, unknown
        self._prefix = SPACE * vocabulary.has_space_prefix
        # No merge crosses a space that no token has after that character, so words can be merged one by one.
        joined = {found for text in self._ids if SPACE in text[1:] for found in re.findall(f"(?s).(?={SPACE})", text)}
        self._word_start = re.compile(f"(?<=[^{re.escape(''.join(sorted(joined | {SPACE})))}])(?={SPACE})")

    def _rank(self, left: str, right: str) -> float | None:
        index = self._ids.get(left + right)
        return None if index is None else -self._scores[index]

    def _spell(self, word: str) -> Iterator[tuple[int | None, str]]:
        """Each id with the text that it completes."""
        for symbol in _merge(word, self._rank):
            if symbol in self._ids:
                yield self._ids[symbol], symbol
                continue
            found = [self._ids.get(f"<0x{byte:02X}>") for byte in symbol.encode()]
            *leading, last = [self._unknown] if None in found else found
            yield from ((index, "") for index in leading)
            yield last, symbol

    def pieces(self, text: str) -> Iterator[Piece]:
        known: dict[str, list[tuple[int | None, str]]] = {}
        start, previous = -len(self._prefix), None
        for word in self._word_start.split(self._prefix + text.replace(" ", SPACE)):
            if word not in known:
                known[word] = list(self._spell(word))
            for index, symbol in known[word]:
                end = start + len(symbol)
                repeats_unknown = index == previous == self._unknown and symbol not in self._ids
                yield None if repeats_unknown else index, len(text[max(start, 0) : max(end, 0)].encode())
                start, previous = end, index


class BytePairs:
    """Joins the neighbours that come first in the list of merges, even where their union is no token."""

    def __init__(self, vocabulary: Vocabulary, merges: list[tuple[str, str]], cutter: Any, whole_words: bool) -> None:
        self._ids, self._cutter, self._whole_words = vocabulary.ids, cutter, whole_words
        self._ranks = {pair: rank for rank, pair in enumerate(merges)}

    def _spell(self, word: str) -> Iterator[Piece]:
        is_whole = self._whole_words and word in self._ids
        for symbol in [word] if is_whole else _merge(word, lambda *pair: self._ranks.get(pair)):
            if symbol in self._ids:
                yield self._ids[symbol], len(symbol)
            else:  # llama.cpp keeps only the visible ASCII of such a symbol.
                yield from ((self._ids.get(each) if each.isascii() else None, 1) for each in symbol)

    def pieces(self, text: str) -> Iterator[Piece]:
        known: dict[str, list[Piece]] = {}
        for word, _ in self._cutter.pre_tokenize_str(text):
            if word not in known:
                known[word] = list(self._spell(word))
            yield from known[word]


class CharacterPairs:
    """Gemma 4's: a list of merges over SentencePiece's spelling. Only line breaks cut a text."""

    def __init__(self, vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> None:
        self._ids = vocabulary.ids
        self._ranks = {pair: rank for rank, pair in enumerate(merges)}

    def pieces(self, text: str) -> Iterator[Piece]:
        start = 0
        for line in re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE)):
            is_whole = line[0] == "\n" and line in self._ids
            for symbol in [line] if is_whole else _merge(line, lambda *pair: self._ranks.get(pair)):
                spelled = [f"<0x{byte:02X}>" for byte in symbol.encode()]
                *leading, last = map(self._ids.get, [symbol] if symbol in self._ids else spelled)
                yield from ((index, 0) for index in leading)
                yield last, len(text[start : start + len(symbol)].encode())
                start += len(symbol)


Merger = SentencePiece | BytePairs | CharacterPairs
