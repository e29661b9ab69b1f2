"""How large a template's values are, and how large an operation's result can be before it is computed."""

import re
from collections.abc import Callable, Collection, Iterator, MappingView
from typing import Any

from jinja2.utils import Namespace

ITEM = 8  # What an item of a list or a dictionary counts, in characters.
_PLAIN = (str, bytes)


def parts(value: Any) -> Collection[Any]:
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, (list, tuple, set, range, MappingView)) else ()  # type: ignore[return-value]


def levels(value: Any) -> Iterator[list[Any]]:
    level = [value]
    while level:
        yield level
        level = [part for each in level if not isinstance(each, _PLAIN) for part in parts(each)]


def size(value: Any, limit: float, known: dict[int, int]) -> int:
    """Roughly the length of the value's text. Stops counting beyond the limit. `known` has sizes by id."""
    total, pending = 0, [value]
    while pending and total <= limit:
        each = pending.pop()
        if isinstance(each, _PLAIN):
            total += len(each)
        elif isinstance(each, int):
            total += each.bit_length() // 3
        elif id(each) in known:
            total += known[id(each)]
        else:
            inner = parts(each)
            total += ITEM * len(inner)
            if not isinstance(inner, range):
                pending += inner
    return total


def _width(*arguments: Any) -> int:
    """Most operations take a width either as a number or as the text to fill it with."""
    return sum(abs(each) if isinstance(each, int) else len(str(each)) for each in arguments if each is not None)


def _formatted(text: Any, *arguments: Any) -> int:
    text = text.decode("latin-1") if isinstance(text, bytes) else str(text)
    values = [each for level in levels(arguments) for each in level]
    specs = re.findall(r"%(?:\([^()]*\))?([-+ #.*\d]*)", text) + re.findall(r":([^{}:]*)\}", text)
    widths = sum(int(digits[:18]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec))
    if "*" in "".join(specs) or re.search(r":[^{}:]*\{", text):  # Widths come from the arguments.
        widths += max(map(_largest_number, values)) * (text.count("*") + text.count("{"))
    repeats = text.count("%(") + text.count("{")
    return widths + repeats * max(len(str(each)) for each in values[1:] or [""])


def _largest_number(value: Any) -> int:
    found = re.findall(r"[1-9]\d*", str(value)) if isinstance(value, (int, str)) else []
    return max((int(digits[:18]) for digits in found), default=0)


def _replaced(text: Any, old: Any = "", new: Any = "", *_: Any) -> int:
    if not isinstance(text, bytes):
        text, old, new = str(text), str(old), str(new)
    return text.count(old) * len(new)


def _indented_json(value: Any, *options: Any) -> int:
    width = _width(*options)
    return width and width * sum((depth + 1) * len(level) for depth, level in enumerate(levels(value)))


def _product(left: Any, right: Any) -> int:
    if isinstance(left, int):
        left, right = right, left
    if not isinstance(right, int) or not isinstance(left, (*_PLAIN, list, tuple)):
        return 0
    return right * len(left) * (1 if isinstance(left, _PLAIN) else ITEM)


def _power(base: Any, exponent: Any) -> int:
    return base.bit_length() * exponent if isinstance(base, int) and isinstance(exponent, int) else 0


def _padded(_: Any, *options: Any) -> int:
    return _width(*options)


def _squared(text: Any, *options: Any) -> int:
    return len(str(text)) * (len(str(text)) // 10_000 + _width(*(each for each in options if isinstance(each, str))))


def _expanded(text: Any, width: int = 8) -> int:
    return text.count("\t" if isinstance(text, str) else b"\t") * width


def _stripped(text: Any, characters: Any = None) -> int:
    return len(str(text)) * (len(characters or "") // 1000)


Estimate = Callable[..., int]
# The operations whose result, or whose time, can be far greater than their arguments. A method's first is its object.
OPERATORS: dict[str, Estimate] = {
    "*": _product,
    "**": _power,
    "%": lambda left, right: _formatted(left, right) if isinstance(left, _PLAIN) else 0,
}
METHODS: dict[str, Estimate] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    **dict.fromkeys(("format", "format_map"), _formatted),
    **dict.fromkeys(("strip", "lstrip", "rstrip"), _stripped),
    "expandtabs": _expanded,
    "join": lambda separator, items: len(separator) * len(items),
    "replace": _replaced,
    "translate": lambda text, table, *_: len(text) * max((len(str(each)) for each in parts(table)), default=1),
}
FILTERS: dict[str, Estimate] = {
    **dict.fromkeys(("batch", "slice"), lambda *arguments: ITEM * _padded(*arguments)),
    **dict.fromkeys(("striptags", "urlize", "wordwrap"), _squared),
    "center": _padded,
    "format": _formatted,
    "indent": lambda text, *options: (len(str(text).splitlines()) + 1) * _width(*options),
    "join": lambda items, *options: len(items) * _width(*options),
    "pprint": lambda value: _indented_json(value, 1),
    "replace": _replaced,
    "round": lambda *arguments: 1000 * _padded(*arguments),
    "sum": lambda items, *_: sum(len(parts(each)) for each in items) * len(items),
    "tojson": _indented_json,
    "trim": _stripped,
}
