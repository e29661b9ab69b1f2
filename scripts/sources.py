"""Every C, C++, CUDA and SYCL source file, with its flags, for the tools that check them."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("src", "bindings", "conformance", "tests", "examples")
# For files that the build's C++ compiler does not see.
PLAIN_FLAGS = ("-std=c++20", f"-I{ROOT}", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}")
_KINDS = ("cuda", "sycl", "c++", "arm", "c")  # The slowest come first.


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    flags: tuple[str, ...] | None
    """None where the build was configured without this file's back end. For CUDA, they are nvcc's."""
    compiler: str | None = None
    """The one that the build runs."""


def _as_built(path: Path, command: str) -> Source:
    compiler, *words = shlex.split(command)
    for option in ("-o", "-c"):
        del words[words.index(option) : words.index(option) + 2]
    return Source(path, "cuda" if path.suffix == ".cu" else "c++", tuple(words), compiler)


def _outside_the_database(path: Path, build: Path) -> Source:
    folders = path.relative_to(ROOT).parts[:-1]
    if path.suffix == ".c":
        return Source(path, "c", ("-xc", f"-I{ROOT / 'include'}"))
    if "sycl" in folders and (build / "sycl_command.txt").exists():
        headers = Path((build / "sycl_command.txt").read_text().split(";")[0]).parents[1] / "include"
        return Source(path, "sycl", (*PLAIN_FLAGS, f"-isystem{headers}", "-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING"))
    if path.stem in ("neon", "i8mm"):
        return Source(path, "arm", (*PLAIN_FLAGS, "-march=armv8.2-a+dotprod+i8mm"))
    return Source(path, "c++", PLAIN_FLAGS if "fuzz" in folders or "examples" in folders else None)


def sources_of(build: Path) -> list[Source]:
    database = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".cpp", ".cu")]
    sources = [
        _as_built(path, commands[path]) if path in commands else _outside_the_database(path, build) for path in paths
    ]
    return sorted(sources, key=lambda source: (_KINDS.index(source.kind), source.path))
