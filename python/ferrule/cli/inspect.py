"""Show a GGUF file's metadata, tensors, types and sizes."""

import argparse
import json
import math
from collections import Counter
from typing import Any

import ferrule
from ferrule.cli.terminal import one_line, table

_SHOWN_ITEMS = 4
_SHOWN_LETTERS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .gguf file, or any shard of one")


def _report(file: ferrule.GgufFile) -> dict[str, Any]:
    tensors = [
        {"name": name, "type": tensor.qtype.name, "shape": list(tensor.shape), "bytes": tensor.data.nbytes}
        for name, tensor in file.tensors.items()
    ]
    types: dict[str, Counter[str]] = {}
    for tensor in file.tensors.values():
        types.setdefault(tensor.qtype.name, Counter()).update(
            tensors=1, values=tensor.shape.numel(), bytes=tensor.data.nbytes
        )
    return {"paths": file.paths, "metadata": file.metadata, "tensors": tensors, "types": types}


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _brief(value: Any) -> str:
    if isinstance(value, list):
        shown = ", ".join(map(_brief, value[:_SHOWN_ITEMS]))
        return f"[{shown}]" if len(value) <= _SHOWN_ITEMS else f"[{shown}, ...] ({len(value):,} items)"
    if isinstance(value, str):
        return repr(value[:_SHOWN_LETTERS]) + ("..." if len(value) > _SHOWN_LETTERS else "")
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count} B" if power == 0 else f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def _type_row(name: str, sums: Counter[str]) -> list[str]:
    bits = f"{8 * sums['bytes'] / sums['values']:.2f}" if sums["values"] else "-"
    return [name, f"{sums['tensors']:,}", f"{sums['values']:,}", _size(sums["bytes"]), bits]


def run(options: argparse.Namespace) -> int:
    report = _report(ferrule.read_gguf(options.file))
    if options.json:
        print(json.dumps(_strict(report)))
        return 0
    metadata = [[key, _brief(value)] for key, value in report["metadata"].items()]
    tensors = [[t["name"], t["type"], " x ".join(map(str, t["shape"])), _size(t["bytes"])] for t in report["tensors"]]
    totals = report["types"] | {"all": sum(report["types"].values(), Counter())}
    print(
        "\n".join(map(one_line, report["paths"])),
        table([["key", "value"], *metadata], left_columns=2),
        table([["tensor", "type", "shape", "size"], *tensors], left_columns=3),
        table(
            [["type", "tensors", "values", "size", "bits"], *(_type_row(*item) for item in totals.items())],
            left_columns=1,
        ),
        sep="\n\n",
    )
    return 0
