"""Loads the model of a command."""

import argparse
import importlib.util
from typing import Any

import torch

import ferrule
from ferrule.cli.arguments import add_device_and_backend, add_model_arguments, positive
from ferrule.cli.terminal import ProgressLine


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_device_and_backend(parser)
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hub id or a folder, in place of the model's own")
    parser.add_argument("--lora", metavar="ADAPTER", help="a PEFT adapter's folder or Hub id")
    parser.add_argument("--threads", type=positive, metavar="N", help="for the CPU (default: one for each core)")
    parser.add_argument(
        "--cpu-experts",
        type=int,
        metavar="N",
        help="keep the experts of N layers on the CPU (default: those that the GPU has no room for)",
    )


def quieten_transformers(command: str) -> None:
    """The command shows its own progress and errors."""
    ferrule.models.require_transformers(command)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _add_adapter(model: Any, name: str) -> None:
    """In place. PEFT would warn of weights that fit no module, and go on without them."""
    import peft

    config = peft.PeftConfig.from_pretrained(name)
    if config.is_prompt_learning:
        raise ValueError(f"--lora {name} must change the model's layers, but it is a learned prompt")
    config.inference_mode = True
    report = peft.get_peft_model(model, config).load_adapter(name, "default", torch_device=str(model.device))
    if unfit := [*report.unexpected_keys, *report.missing_keys]:
        raise ValueError(f"--lora {name} is for another model: the tensor {unfit[0]} is in only one of them")
    model.eval()


def load_model(options: argparse.Namespace) -> tuple[Any, Any]:
    if options.lora and importlib.util.find_spec("peft") is None:
        raise ImportError("--lora needs the package peft")
    if options.threads:
        torch.set_num_threads(options.threads)
    with ProgressLine(quiet=options.json) as progress:
        progress("starting", 0, 1)
        quieten_transformers(options.command)
        model, tokenizer = ferrule.load(
            options.model,
            gguf_file=options.gguf_file,
            quantize=options.quantize,
            device=options.device or ("cpu" if options.backend else None),
            dtype=options.dtype,
            cpu_experts=options.cpu_experts,
            tokenizer=options.tokenizer,
            mmproj=False,
            revision=options.revision,
            progress=progress,
        )
        if tokenizer is None:
            raise ValueError(f"{options.model} has no tokenizer; name one with --tokenizer")
        if options.lora:
            _add_adapter(model, options.lora)
    return model, tokenizer
