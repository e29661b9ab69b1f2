"""Finds the special tokens in a text as llama.cpp does: the longest first, wherever it is."""

from typing import Any

_SPACES = b" \t\n\v\f\r"


def can_overlap(texts: list[str]) -> bool:
    """If not, matching from the left finds the same tokens."""
    firsts = {text[0] for text in texts}
    return any(not firsts.isdisjoint(text[1:]) for text in texts)


class SpecialTokens:
    def __init__(self, added: dict[int, Any]) -> None:
        """Takes the `AddedToken` of each id."""
        # Thousands of tokens can share a start, and one search rules them all out.
        self._by_start: dict[bytes, list[tuple[bytes, int]]] = {}
        self.added = added
        for index, token in added.items():
            spelling = token.content.encode()
            self._by_start.setdefault(spelling[:3], []).append((spelling, index))

    def _in_order(self, text: bytes) -> list[tuple[bytes, int]]:
        likely = [each for start, tokens in self._by_start.items() if start in text for each in tokens]
        return sorted(likely, key=lambda each: (-len(each[0]), each[1]))

    def find(self, text: bytes, with_control: bool) -> list[tuple[int, int, int]]:
        """The start, the end and the id of each, from left to right."""
        found = []
        taken = bytearray(len(text) + 1)
        for spelling, index in self._in_order(text):
            token = self.added[index]
            start = text.find(spelling) if with_control or not token.special else -1
            while start >= 0:
                end = start + len(spelling)
                if (clash := taken.find(1, start, end)) >= 0:
                    end = taken.find(0, clash)
                elif token.single_word and (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
                    end = start + 1
                else:
                    while token.rstrip and end < len(text) and text[end] in _SPACES and not taken[end]:
                        end += 1
                    while token.lstrip and start > 0 and text[start - 1] in _SPACES and not taken[start - 1]:
                        start -= 1
                    taken[start:end] = b"\1" * (end - start)
                    found.append((start, end, index))
                start = text.find(spelling, end)
        return sorted(found)
