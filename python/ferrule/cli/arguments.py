"""Arguments that several commands take."""

import argparse
import importlib.util
from pathlib import Path

DTYPES = ("float32", "bfloat16", "float16")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def check_plot(path: str | None) -> None:
    """Before the measurements, which take a while."""
    if path is None:
        return
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"--plot: there is no folder {Path(path).parent}")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a checkpoint's folder, or a .gguf file")
    parser.add_argument("--quantize", metavar="TYPE", help="quantise float matrices on load, such as to q8_0 or q4_k_m")
    parser.add_argument("--gguf-file", metavar="NAME", help="a file within the Hub repository or the folder")
    parser.add_argument("--dtype", choices=DTYPES, help="of the activations")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if Ferrule can use one)")


def add_device_and_backend(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--backend", help="run CPU tensors on this back end, such as cpu:portable or reference")
