"""The process of one candidate: `python -m ferrule.bench.models.candidate JOB START_TIME ANSWER_FILE`."""

import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

import ferrule
from ferrule.bench.models import llama_cpp
from ferrule.bench.models.accuracy import random_tokens, score
from ferrule.bench.models.baseline_speedups import SPEEDUPS, Options
from ferrule.bench.models.drafts import with_random_drafts
from ferrule.bench.models.job import DRAFTS, LLAMA_CPP, Job
from ferrule.bench.models.models import build_model


class _Clock:
    """A streamer, which is given each token once it has reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _request(model: Any, job: Job, more_options: Options) -> dict[str, float | None]:
    ids = random_tokens(model, job.batch, job.prompt_tokens).to(model.device)
    mask, clock, options = torch.ones_like(ids), _Clock(), more_options()
    if job.candidate == DRAFTS:
        options |= with_random_drafts(model, clock)
    start = time.perf_counter()
    model.generate(ids, attention_mask=mask, max_new_tokens=job.new_tokens, streamer=clock, **options)
    end = time.perf_counter()
    _, first, *later = clock.times
    return {
        "time_to_first_token": first - start,
        "time_per_output_token": (later[-1] - first) / len(later) if later else None,
        "end_to_end_time": end - start,
    }


def _forget_peak_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        return
    with suppress(OSError):  # Some containers refuse, and then loading counts too.
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory(device: torch.device) -> int | None:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return None if found is None else int(found[1]) * 1024


@torch.no_grad()
def measure(job: Job, start_time: float) -> dict[str, Any]:
    if job.candidate == LLAMA_CPP:
        return llama_cpp.measure(job)
    model = build_model(job)
    context = model.config.get_text_config().max_position_embeddings
    if job.prompt_tokens + job.new_tokens > context:
        raise ValueError(f"the model's context is {context} tokens, got {job.prompt_tokens} + {job.new_tokens}")
    model.generation_config = GenerationConfig()  # Greedy, with no token that ends it early.
    answer: dict[str, Any] = {}
    if job.rounds > 0:
        more_options = SPEEDUPS[job.candidate](model, job) if job.candidate in SPEEDUPS else dict
        with ferrule.trace() as calls:
            first = _request(model, job, more_options)
        answer["replays"] = any("replay: " in call.kernel for call in calls)
        del calls
        answer["start_up_time"] = [time.time() - start_time]
        answer["first_token_after_loading"] = [first["time_to_first_token"]]
        if job.candidate != "eager":
            _request(model, job, more_options)  # A second call captures CUDA graphs, and records a short prompt.
        _forget_peak_memory(model.device)
        requests = [_request(model, job, more_options) for _ in range(job.rounds)]
        answer |= {name: [request[name] for request in requests] for name in first}
        answer["peak_memory"] = [_peak_memory(model.device)]
    if job.scored_tokens > 0:
        answer["accuracy"] = score(model, job)
    return answer


def main(job: str, start_time: str, answer_file: str) -> None:
    try:
        answer = measure(Job(**json.loads(job)), float(start_time))
    except Exception as error:
        if os.environ.get("FERRULE_DEBUG") == "1":
            raise
        answer = {"error": str(error).strip().partition("\n\n")[0] or type(error).__name__}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
