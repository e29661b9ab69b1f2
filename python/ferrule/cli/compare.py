"""Time a whole model in Transformers, torch.compile, llama.cpp and Ferrule, and compare its accuracy."""

import argparse
import json
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import ferrule
from ferrule.bench.models import report
from ferrule.bench.models.job import DRAFTS, LLAMA_CPP, REFERENCE, Job, run_in_process
from ferrule.bench.models.text import FIRST_READ, open_text
from ferrule.cli.arguments import DTYPES, add_device_argument, add_model_arguments, check_plot, positive
from ferrule.cli.machine import describe_hardware, describe_machine
from ferrule.cli.terminal import ProgressLine, one_line, table
from ferrule.runtime.devices import choose_device, default_dtype

_CANDIDATES = ("eager", "compile", "graph", LLAMA_CPP, "ferrule", DRAFTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_device_argument(parser)
    parser.add_argument(
        "--random-weights", action="store_true", help="read only MODEL's config, which may be a JSON file"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_CANDIDATES,
        default=("eager", "compile", "ferrule"),
        help="default: eager, compile and ferrule",
    )
    parser.add_argument(
        "--gated-routes", action="store_true", help="run Ferrule with the fused and the split gated norm"
    )
    for flag, default, meaning in (
        ("--prompt-tokens", 512, "random tokens in a request"),
        ("--new-tokens", 64, "tokens in its answer"),
        ("--batch", 1, "sequences in a request"),
        ("--rounds", 3, "timed requests in a process"),
        ("--processes", 2, "for each candidate"),
        ("--scored-tokens", 512, "at most, for the accuracy"),
    ):
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    parser.add_argument(
        "--text", metavar="FILE", help="UTF-8 text for the accuracy and perplexity (default: random tokens)"
    )
    parser.add_argument("--no-accuracy", action="store_true", help="only take the times")
    parser.add_argument(
        "--reference-dtype",
        choices=DTYPES,
        help="of the original model that accuracy is measured from (default: --dtype)",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the result; needs matplotlib")


def _check(options: argparse.Namespace) -> None:
    ferrule.models.require_transformers("compare")
    check_plot(options.plot)
    if DRAFTS in options.only and options.batch > 1:
        raise ValueError(f"the candidate drafts takes one sequence, got --batch {options.batch}")
    if options.scored_tokens < 2:
        raise ValueError(f"--scored-tokens must be at least 2, got {options.scored_tokens}")
    if options.text is not None:
        if Path(options.text).exists() and not Path(options.text).is_file():  # Each process reads it anew.
            raise ValueError(f"--text {options.text} must be a regular file")
        with open_text(options.text) as file:
            if not any(part.strip() for part in iter(lambda: file.read(FIRST_READ), "")):
                raise ValueError(f"--text {options.text} is empty")
        if options.model.endswith(".json"):
            raise ValueError("--text needs a tokenizer, and a config file has none")


def _jobs(options: argparse.Namespace, first: Job) -> list[Job]:
    """The candidates take turns. Each is scored once, and the reference before the others."""
    names = [name for name in _CANDIDATES if name in options.only]
    if options.gated_routes:
        names = [*(name for name in names if name != "ferrule"), "ferrule-fused", "ferrule-split"]
    jobs = [
        replace(first, candidate=name, scored_tokens=first.scored_tokens if process == 0 and name != LLAMA_CPP else 0)
        for process in range(options.processes)
        for name in names
    ]
    reference = replace(first, dtype=options.reference_dtype or first.dtype, rounds=0)
    needs_reference = any(job.scored_tokens for job in jobs) and (names[0] != "eager" or reference.dtype != first.dtype)
    return [reference, *jobs] if needs_reference else jobs


def _run_all(jobs: list[Job], progress: ProgressLine) -> dict[str, dict[str, Any]]:
    answers: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for done, job in enumerate(jobs):
        progress(f"running {job.candidate}", done + 1, len(jobs) + 1)
        if any("error" in answer for answer in answers[job.candidate]):
            continue
        lacks_reference = done > 0 and "error" in answers[jobs[0].candidate][0]
        answers[job.candidate].append(run_in_process(replace(job, scored_tokens=0) if lacks_reference else job))
    return {name: report.summarise(each) for name, each in answers.items()}


def _print(job: Job, hardware: str, results: dict[str, dict[str, Any]], reference: Job) -> None:
    print(one_line(f"{job.model}{' with random weights' * job.random_weights}, {job.dtype}, on {hardware}"))
    print(f"{job.batch} x {job.prompt_tokens} tokens in, {job.new_tokens} out", end="\n\n")
    print(table(report.rows_of(results), left_columns=1), end="\n\n")
    if any("kl_divergence" in result for result in results.values()):
        print(
            one_line(
                f"Accuracy is beside the original model in {reference.dtype}, on {job.text_file or 'random tokens'}."
            )
        )
    for name, result in results.items():
        if "error" in result:
            print(one_line(f"{name} could not run: {result['error']}"))
        elif name.startswith(("ferrule", DRAFTS)) and job.new_tokens > 1 and not result["replays"]:
            print(f"{name} did not replay its decode steps.")


def run(options: argparse.Namespace) -> int:
    _check(options)
    device = choose_device(options.device)
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder, ProgressLine(quiet=options.json) as progress:
        job = Job(
            REFERENCE,
            options.model,
            options.gguf_file,
            options.random_weights,
            options.quantize,
            str(device),
            options.dtype or str(default_dtype(device)).removeprefix("torch."),
            options.batch,
            options.prompt_tokens,
            options.new_tokens,
            options.rounds,
            options.text,
            0 if options.no_accuracy else options.scored_tokens,
            folder,
        )
        if LLAMA_CPP in options.only:
            from ferrule.bench.models import llama_cpp  # It needs the extra `transformers`.

            llama_cpp.check(job)
        jobs = _jobs(options, job)
        results = _run_all(jobs, progress)
    if not any("end_to_end_time" in result for result in results.values()):
        raise RuntimeError([*results.values()][-1]["error"])

    if options.json:
        workload = {
            name: getattr(job, name)
            for name in ("model", "quantize", "device", "dtype", "batch", "prompt_tokens", "new_tokens")
        }
        print(json.dumps(workload | {"machine": describe_machine(), "results": results}))
    else:
        _print(job, describe_hardware(device), results, jobs[0])
    if options.plot:
        report.draw(results, options.plot)
    return int(any("error" in result for name, result in results.items() if name.startswith("ferrule")))
