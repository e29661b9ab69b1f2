"""Show the versions, the back ends that can run here, and why the others cannot."""

import argparse
import json

from ferrule.cli.machine import describe_machine, format_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(options: argparse.Namespace) -> int:
    machine = describe_machine()
    print(json.dumps(machine) if options.json else format_machine(machine))
    return 0
