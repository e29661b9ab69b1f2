"""Write a model as a quantised GGUF file, which llama.cpp runs too."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import ferrule
from ferrule.bench.models.text import open_text, read_tokens
from ferrule.cli.arguments import add_device_argument, positive
from ferrule.cli.loading import quieten_transformers
from ferrule.cli.terminal import ProgressLine, one_line
from ferrule.progress import Progress
from ferrule.runtime.devices import choose_device

_LEAST_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id or a checkpoint's folder")
    parser.add_argument("out", help="the GGUF file to write")
    parser.add_argument(
        "--type", default="q4_k_m", help="such as q3_k_m, q5_k_m, iq4_xs or q8_0 (default: %(default)s)"
    )
    parser.add_argument("--calibrate", metavar="TEXT", help="a file of typical UTF-8 text, for a smaller error")
    parser.add_argument(
        "--calibration-tokens", type=positive, default=32768, metavar="N", help="at most (default: %(default)s)"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    add_device_argument(parser)


def _importance(export: Any, options: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from ferrule.transformers.export.calibration import measure_importance

    tokenizer = export.tokenizer
    with open_text(options.calibrate, "--calibrate") as text:
        _, ids, is_whole = read_tokens(text, tokenizer, options.calibration_tokens)
    if is_whole and len(ids) < min(_LEAST_TOKENS, options.calibration_tokens):
        raise ValueError(f"--calibrate {options.calibrate} must have at least {_LEAST_TOKENS} tokens, got {len(ids)}")
    begin = ids[:1] * export.metadata["tokenizer.ggml.add_bos_token"]
    model, _ = ferrule.load(
        export.name,
        quantize="q8_0",
        device=options.device,
        tokenizer=tokenizer,
        progress=progress,
        **export.hub.options,
    )
    return measure_importance(model, ids[len(begin) :], begin, progress)


def _check_out(out: Path) -> None:
    if out.is_dir():
        raise IsADirectoryError(f"{out} is a folder; name a .gguf file")
    if not out.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {out.parent}")
    if out.exists() and out.suffix.lower() != ".gguf":
        raise FileExistsError(f"{out} exists, and only a .gguf file is replaced")


def run(options: argparse.Namespace) -> int:
    _check_out(out := Path(options.out).expanduser())
    device = choose_device(options.device)
    with ProgressLine(quiet=options.json) as progress:
        progress("starting", 0, 1)
        quieten_transformers("quantize")
        from ferrule.transformers.export.gguf_file import TYPES, Export
        from ferrule.transformers.loading.hub import Hub

        if options.type.lower() not in TYPES:
            raise ValueError(f"--type must be one of {', '.join(TYPES)}, got {options.type!r}")
        try:
            export = Export(options.model, TYPES[options.type.lower()], Hub(options.revision))
            export.write(out, _importance(export, options, progress) if options.calibrate else {}, device, progress)
        except ValueError as error:
            raise ValueError(f"{options.model}: {error}") from error
    forms, size = export.tensors.forms.values(), out.stat().st_size
    bits = 8 * size / sum(shape.numel() for shape, _ in forms)
    types = dict(Counter(qtype.name for _, qtype in forms).most_common())
    if export.has_towers:
        print("The file has the text model alone.", file=sys.stderr)
    if options.json:
        architecture = export.tensors.architecture.name
        print(
            json.dumps(
                {"path": str(out), "architecture": architecture, "bytes": size, "bits_per_weight": bits, "types": types}
            )
        )
    else:
        counts = ", ".join(f"{count} {name}" for name, count in types.items())
        print(f"{one_line(str(out))}: {size / 2**20:.1f} MiB, {bits:.2f} bits for each weight; tensors: {counts}")
    return 0
