"""Time the kernels beside the memory's ceiling and beside their peers."""

import argparse
import json
from contextlib import nullcontext

import torch

import ferrule
from ferrule.bench.kernels import call, deltanet, fp8, matmul, mla, moe, norm, paged, plot, route, sparse
from ferrule.bench.kernels.timing import Plan, Result, batch_invariant_case, measure
from ferrule.cli.arguments import add_device_and_backend, check_plot, positive
from ferrule.cli.machine import describe_hardware, describe_machine
from ferrule.cli.terminal import ProgressLine, one_line, table
from ferrule.runtime.devices import choose_device
from ferrule.runtime.quant_type import type_id

_FAMILIES = {
    "norm": norm,
    "route": route,
    "fp8": fp8,
    "call": call,
    "matmul": matmul,
    "moe": moe,
    "mla": mla,
    "sparse": sparse,
    "paged": paged,
    "deltanet": deltanet,
}
# Their sizes are heads and sequences, for which those that suit the others would be far too large.
_LAYER_FAMILIES = ("mla", "sparse", "paged", "deltanet")


def _shape(text: str) -> tuple[int, int]:
    rows, _, width = text.lower().partition("x")
    try:
        return positive(rows), positive(width)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"must be like 4096x14336, got {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "family", nargs="?", choices=_FAMILIES, help="default: all, but for attention and deltanet if sizes are given"
    )
    add_device_and_backend(parser)
    parser.add_argument(
        "--shape",
        type=_shape,
        nargs="+",
        metavar="ROWSxWIDTH",
        help="of a norm's input or a weight; for attention and deltanet, tokens by heads",
    )
    parser.add_argument("--types", nargs="+", metavar="TYPE", help="weight types, such as q4_0 q6_k")
    parser.add_argument(
        "--batch", type=positive, nargs="+", metavar="N", help="tokens in a matmul, or sequences in a decode"
    )
    parser.add_argument("--rounds", type=positive, default=7, metavar="N", help="default: %(default)s")
    parser.add_argument("--no-peers", action="store_true", help="time only Ferrule and the ceiling")
    parser.add_argument("--batch-invariant", action="store_true", help="time the ops in that mode, beside the default")
    parser.add_argument("--ggml", metavar="FOLDER", help="where libggml is (default: in the llama_cpp package)")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the speed of matmul or moe against the batch; needs matplotlib"
    )


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _table(results: list[Result]) -> str:
    peers = list(dict.fromkeys(name for result in results for name in result.peer_seconds))
    rows = [["op", "shape", "time", "of ceiling", *peers, "best peer / ours"]]
    for result in results:
        times = [_time(result.peer_seconds.get(name)) for name in peers]
        ratio = "-" if result.ratio is None else f"{result.ratio:.2f}x"
        rows.append([result.op, result.shape, _time(result.seconds), f"{result.share_of_ceiling:.0%}", *times, ratio])
    return table(rows, left_columns=2)


def _families(options: argparse.Namespace) -> list[str]:
    if options.family:
        return [options.family]
    return [name for name in _FAMILIES if name not in _LAYER_FAMILIES or not (options.shape or options.batch)]


def run(options: argparse.Namespace) -> int:
    if options.plot and options.family not in ("matmul", "moe"):
        raise ValueError(f"--plot needs the family matmul or moe, got {options.family}")
    check_plot(options.plot)
    device = choose_device(options.device or ("cpu" if options.backend else None))
    types = [ferrule.QuantType(type_id("--types", name)) for name in options.types or ()]
    with_peers = not (options.no_peers or options.batch_invariant)
    plan = Plan(device, options.shape or [], types, options.batch or [], with_peers, options.ggml)
    results: dict[str, list[Result]] = {}
    with (
        torch.no_grad(),
        ferrule.use_backend(options.backend) if options.backend else nullcontext(),
        ProgressLine(quiet=options.json) as progress,
    ):
        for family in _families(options):
            cases = _FAMILIES[family].cases(plan)
            for done, make_case in enumerate(cases):
                progress(f"timing {family}", done + 1, len(cases))
                case = batch_invariant_case(make_case) if options.batch_invariant else make_case()
                results.setdefault(family, []).append(measure(case, options.rounds, device))
                del case  # Before the next one takes its memory.

    if options.json:
        rows = [result.as_json() for family in results.values() for result in family]
        print(json.dumps({"device": str(device), "machine": describe_machine(), "results": rows, "notes": plan.notes}))
    else:
        print(one_line(describe_hardware(device)))
        print(*map(_table, results.values()), *map(one_line, plan.notes), sep="\n\n")
    if options.plot:
        plot.draw([result.as_json() for result in results[options.family]], options.plot)
    return 0
