"""Writing to a terminal. Text from users, files and models stays text."""

import re
import sys
from collections.abc import Sequence
from types import TracebackType

# Control codes other than tab and newline, changes of direction, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    escaped = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def table(rows: Sequence[Sequence[str]], left_columns: int = 99) -> str:
    """Columns after the first `left_columns` are aligned right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


class ProgressLine:
    """Progress on standard error: a bar on a terminal, and otherwise one line for each stage."""

    _BAR_WIDTH = 24

    def __init__(self, quiet: bool = False) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._quiet = quiet and not self._is_terminal
        self._stage = ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._is_terminal:
            filled = self._BAR_WIDTH * done // max(total, 1)
            bar = "#" * filled + "-" * (self._BAR_WIDTH - filled)
            print(
                f"\r\x1b[K[{bar}] {100 * done // max(total, 1):3}% {one_line(stage)[:46]}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        elif stage != self._stage and done > 0 and not self._quiet:
            print(f"{one_line(stage)} ...", file=sys.stderr, flush=True)
            self._stage = stage

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
