"""Arguments that several commands take."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if Ferrule can use one)")
    parser.add_argument("--backend", help="run CPU tensors on this back end, such as cpu:portable or reference")
