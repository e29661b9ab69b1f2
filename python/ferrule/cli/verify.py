"""Run the conformance cases on this machine's devices, and print a report to attach to a bug."""

import argparse
import json
import signal
import subprocess
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from ferrule.cli.machine import describe_machine, format_machine
from ferrule.cli.terminal import ProgressLine, one_line, table
from ferrule.runtime.backends import backend_infos
from ferrule.runtime.library import FOLDER

PROGRAM = FOLDER / "ferrule-conformance"
_USAGE_ERROR = 2


@dataclass
class Outcome:
    backend: str
    case: str
    failure: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", action="append", metavar="NAME", help="such as sycl or cpu:avx2 (default: all)")
    parser.add_argument("--device", type=int, default=0, metavar="INDEX", help="which GPU (default: %(default)s)")
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the cases whose name has this text")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the report here too")


def _ending(status: int, errors: str) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"the program ended ({cause}), so later cases did not run. {errors[-500:]}".strip()


def _run_backend(backend: str, options: argparse.Namespace, progress: ProgressLine) -> list[Outcome]:
    """In a process of its own, so that a crash in a driver still leaves a report."""
    flags = {"--backend": backend, "--device": options.device, "--filter": options.filter, "--seed": options.seed}
    command = [str(PROGRAM), "--json", *(str(part) for pair in flags.items() for part in pair)]
    outcomes: list[Outcome] = []
    running, total = "starting", None
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace") as process:
            # Drivers may print lines of their own.
            for event in (json.loads(line) for line in process.stdout or () if line.startswith('{"')):
                total = event.get("total", total)
                if "case" in event:
                    backend, running = event["backend"], event["case"]
                    progress(f"checking {backend}", len(outcomes) + 1, total or 0)
                elif "failure" in event:
                    outcomes.append(Outcome(backend, running, event["failure"]))
                    running = "finishing"
        errors.seek(0)
        if process.returncode == _USAGE_ERROR and total is None:
            raise ValueError(errors.read())
        if total is None or len(outcomes) < total or process.returncode not in (0, 1):
            outcomes.append(Outcome(backend, running, _ending(process.returncode, errors.read())))
    return outcomes


def _summary(outcomes: list[Outcome]) -> str:
    failures = [outcome for outcome in outcomes if outcome.failure is not None]
    ran, failed = (Counter(outcome.backend for outcome in group) for group in (outcomes, failures))
    rows = [(backend, str(count - failed[backend]), str(failed[backend])) for backend, count in ran.items()]
    return "\n\n".join(
        [
            table([("back end", "passed", "failed"), *rows], left_columns=1),
            *(one_line(f"FAILED on {outcome.backend}: {outcome.case}: {outcome.failure}") for outcome in failures),
            f"{len(outcomes) - len(failures)} passed, {len(failures)} failed",
        ]
    )


def run(options: argparse.Namespace) -> int:
    if options.device < 0 or not 0 <= options.seed < 10**9:
        raise ValueError("--device must be at least 0, and --seed between 0 and 999999999")
    if options.report:
        options.report.touch()  # A bad path should not cost a whole run.
    # The route through torch_npu is Python's, so the C++ suite cannot run it.
    backends = options.backend or [info.name for info in backend_infos() if info.variants and info.name != "npu"]
    with ProgressLine(quiet=options.json) as progress:
        outcomes = [outcome for backend in backends for outcome in _run_backend(backend, options, progress)]
    if not outcomes:
        raise ValueError(f"no case of {', '.join(backends)} matches {options.filter!r}")
    passed = all(outcome.failure is None for outcome in outcomes)

    machine = describe_machine()
    settings = {"seed": options.seed, "device": options.device, "filter": options.filter}
    if options.json:
        report = json.dumps({"passed": passed, "machine": machine, **settings, "cases": list(map(asdict, outcomes))})
    else:
        chosen = one_line(", ".join(f"{name} {value!r}" for name, value in settings.items()))
        report = "\n\n".join([format_machine(machine), chosen, _summary(outcomes)])
    print(report)
    if options.report:
        options.report.write_text(report + "\n")
    return 0 if passed else 1
