"""Adds what programs can now rely on to tests/surface.txt, from which a line leaves only with an upgrade step."""

import argparse
import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import ferrule
from ferrule.cli import _parser
from ferrule.vllm.plugin import PARTS

ROOT = Path(__file__).parents[1]
LIST = ROOT / "tests/surface.txt"


def _callable(name: str, function: Any) -> Iterator[str]:
    """Parameters may be added, if they have a default. So the first line has the others."""
    parameters = list(inspect.signature(function).parameters.values())
    yield f"python {name}({', '.join(each.name for each in parameters if each.default is each.empty)})"
    for place, each in enumerate(parameters):
        if each.default is not each.empty:
            yield f"python {name}({'*' if each.kind == each.KEYWORD_ONLY else place}, {each.name}={each.default!r})"


def _class(name: str, kind: type) -> Iterator[str]:
    yield f"python class {name}"
    if issubclass(kind, enum.Enum):
        yield from (f"python {name}.{member.name} = {member.value}" for member in kind)
    for field, value in (dict.fromkeys(getattr(kind, "__dataclass_fields__", ())) | dict(vars(kind))).items():
        if inspect.isfunction(value) and not field.startswith("_"):
            yield from _callable(f"{name}.{field}", value)
        elif not field.startswith("_") and not field[0].isupper():
            yield f"python {name}.{field}"


def _schema(text: str) -> Iterator[str]:
    """An op may gain a last argument, if it has a default."""
    yield f"torch {text}"
    if (shorter := re.sub(r", [^,=]+=[^,)]+(?=\) ->)", "", text)) != text:
        yield from _schema(shorter)


def _python() -> Iterator[str]:
    public = {name: getattr(ferrule, name) for name in ferrule.__all__ if name != "compat"}
    for name, value in vars(ferrule.compat).items():
        if getattr(value, "__module__", "") == "ferrule.compat" and not name.startswith("_"):
            public[f"compat.{name}"] = value
    for name, value in public.items():
        yield from (_class if isinstance(value, type) else _callable)(name, value)
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("ferrule::"):
            yield from _schema(str(schema))
    yield from (f"vllm part {part}" for part in PARTS)


def _c() -> Iterator[str]:
    header = " ".join(
        re.sub(r"/\*.*?\*/|#.*?\n", "", (ROOT / "include/ferrule/ferrule.h").read_text(), flags=re.DOTALL).split()
    )
    for found in re.findall(r"FERRULE_API ([^;]*);|(typedef [^;{]*(?:{[^}]*})?[^;]*);|(FERRULE_\w+ = -?\d+)", header):
        yield f"c {''.join(found)}"


def _command_line() -> Iterator[str]:
    commands = next(each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield from (f"ferrule {command} {flag} {choice}".strip() for choice in ["", *(action.choices or ())])


def surface() -> set[str]:
    return {*_python(), *_c(), *_command_line()}


def listed() -> set[str]:
    return set(LIST.read_text().splitlines())


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(listed() | surface())))
