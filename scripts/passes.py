"""Remembers that a check has passed, until its command or any file that it read changes."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from sources import ROOT


@functools.cache
def _digest_of(path: str) -> str:
    file = ROOT / path
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else "missing"


def _state_of(paths: list[str]) -> str:
    return "".join(f"{_digest_of(path)} {path}\n" for path in paths)


def passes(folder: Path, command: list[str], check: Callable[[], list[str] | None]) -> bool:
    """`check` returns the files that it read, or None if it failed. A pass holds in any checkout."""
    record = folder / hashlib.sha256(repr(command).replace(str(ROOT), ".").encode()).hexdigest()
    known = record.read_text() if record.exists() else ""
    if known and known == _state_of([line.partition(" ")[2] for line in known.splitlines()]):
        return True
    if (read := check()) is None:
        return False
    folder.mkdir(parents=True, exist_ok=True)
    new_record = record.with_suffix(f".{os.getpid()}")
    new_record.write_text(_state_of([path.removeprefix(f"{ROOT}/") for path in read]))
    new_record.replace(record)
    return True
