"""llama.cpp as a candidate, through its own `llama-batched-bench`."""

import itertools
import os
import re
import shutil
import statistics
import subprocess
from typing import Any

import torch

from ferrule.bench.models.job import Job
from ferrule.gguf.reader import shards_of
from ferrule.transformers.loading.sources import find_gguf

_PROGRAM = "llama-batched-bench"
_CONTEXT_UNIT = 256  # llama.cpp pads each sequence's cache to this.
_MICRO_BATCHES = (512, 4096)  # Its default, and the size that is often faster for long prompts.
# Not read as JSON, since a speed of 0 / 0 is printed as "nan".
_ROUND = re.compile(r'"t_pp": ([\d.]+),.*"t_tg": ([\d.]+),')


def check(job: Job) -> None:
    """Both sides must have the same weights."""
    if job.random_weights or find_gguf(job.model, job.gguf_file) is None:
        raise ValueError("the candidate llama.cpp needs a GGUF file")
    if job.quantize is not None:
        raise ValueError("the candidate llama.cpp runs the file as it is, so it cannot be compared with --quantize")
    if shutil.which(_PROGRAM) is None:
        raise ValueError(f"the candidate llama.cpp needs its {_PROGRAM} on PATH")


def _command(job: Job) -> list[str]:
    path, device = str(find_gguf(job.model, job.gguf_file)), torch.device(job.device)
    # A build without that device then fails, and is not timed on the CPU in its place.
    name = "none" if device.type == "cpu" else f"{'SYCL' if device.type == 'xpu' else 'CUDA'}{device.index or 0}"
    tokens = job.prompt_tokens + job.new_tokens
    options = {
        "--model": shards_of(path)[0],
        "--device": name,
        "--gpu-layers": 0 if device.type == "cpu" else "all",
        "--fit": "off",
        "--threads": torch.get_num_threads(),
        "--ctx-size": job.batch * (tokens + -tokens % _CONTEXT_UNIT),
        "--batch-size": _MICRO_BATCHES[-1],
        "-npp": job.prompt_tokens,
        "-ntg": job.new_tokens - 1,  # The prompt gives the first token.
        "-npl": ",".join([str(job.batch)] * (1 + job.rounds)),  # The first round warms up.
        "--output-format": "jsonl",
    }
    return [_PROGRAM, *map(str, itertools.chain(*options.items()))]


def _times(job: Job, words: list[str]) -> dict[str, list[float]]:
    # Threads that sleep at each barrier can make it five times slower.
    variables = os.environ | {"OMP_WAIT_POLICY": "active"}
    process = subprocess.run(
        words, env=variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    rounds = [(float(prompt), float(later)) for prompt, later in _ROUND.findall(process.stdout)][1:]
    # The last round may be missing, since the program does not wait for its logger when it exits.
    if process.returncode != 0 or not rounds:
        cause = re.search(r"(?i)(error|failed).*", process.stderr)
        raise RuntimeError(f"{_PROGRAM} ended with status {process.returncode}: {cause[0] if cause else 'no times'}")
    times = {"time_to_first_token": [prompt for prompt, _ in rounds], "end_to_end_time": list(map(sum, rounds))}
    if job.new_tokens > 1:
        times["time_per_output_token"] = [later / (job.new_tokens - 1) for _, later in rounds]
    return times


def measure(job: Job) -> dict[str, Any]:
    """Each time comes from the settings that are best for it."""
    sizes = _MICRO_BATCHES if job.batch * job.prompt_tokens > _MICRO_BATCHES[0] else _MICRO_BATCHES[:1]
    command = _command(job)
    found, errors = [], []
    for flash_attention, size in itertools.product(("on", "off"), sizes):
        settings = ["--flash-attn", flash_attention, "--ubatch-size", str(size)]
        try:
            found.append(_times(job, [*command, *settings]))
        except RuntimeError as error:
            errors.append(str(error))
    if not found:
        return {"error": errors[0]}
    return {name: min((each[name] for each in found), key=statistics.median) for name in found[0]}
