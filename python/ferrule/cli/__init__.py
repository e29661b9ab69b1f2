"""The `ferrule` command. Each subcommand is a file with `add_arguments` and `run`."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import ferrule
from ferrule.cli import bench, chat, compare, generate, info, inspect, quantize, verify
from ferrule.cli.terminal import one_line

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "quantize": quantize,
    "compare": compare,
    "info": info,
    "inspect": inspect,
    "bench": bench,
    "verify": verify,
}
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ferrule", description=ferrule.__doc__)
    parser.add_argument("--version", action="version", version=f"ferrule {ferrule.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is ours. Importing Transformers would set off collections for a second.
        gc.set_threshold(200_000)
    options = _parser().parse_args(arguments)
    try:
        return _COMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit.
        return 1
    except Exception as error:
        if os.environ.get("FERRULE_DEBUG") == "1":
            raise
        message = one_line(str(error) or type(error).__name__)
        print(f"ferrule {options.command}: error: {message}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": message}))
        return 1
