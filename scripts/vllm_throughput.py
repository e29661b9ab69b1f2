"""Prints vLLM's throughput with the plug-in, beside vLLM alone or, for a GGUF file, beside llama.cpp.

Each time is the best of the rounds. A config's JSON file stands for random weights.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ferrule.bench.models import llama_cpp
from ferrule.bench.models.job import LLAMA_CPP, Job

# For each number of requests, the seconds to the first tokens and to the last.
Times = dict[int, tuple[float, float]]


class Engine:
    """Its methods run in a process of its own, since the plug-in's parts are chosen once for a process."""

    llm: Any

    @classmethod
    def start(cls, model: str, options: argparse.Namespace, disabled: str) -> None:
        os.environ.update(FERRULE_VLLM_DISABLE=disabled, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
        from vllm import LLM

        length = options.prompt_tokens + options.new_tokens
        defaults = {"dtype": "bfloat16", "max_model_len": length, "kv_cache_memory_bytes": 1 << 31}
        weights = {"load_format": "dummy"} if options.model.endswith(".json") else {}
        cls.llm = LLM(model, skip_tokenizer_init=True, **defaults | weights | options.engine)

    @classmethod
    def seconds(cls, requests: int, prompt_tokens: int, new_tokens: int) -> float:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        prompts = [random.choices(range(3, 250), k=prompt_tokens) for _ in range(requests)]
        start = time.perf_counter()
        cls.llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return time.perf_counter() - start


def vllm_times(model: str, options: argparse.Namespace, *disabled: str) -> list[Times]:
    """The engines take turns, so that a busy host slows them alike."""
    times: list[Times] = [{} for _ in disabled]
    with ExitStack() as stack:
        engines = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in disabled]
        for engine, parts in zip(engines, disabled, strict=True):
            engine.submit(Engine.start, model, options, parts).result()

        def best(requests: int, new_tokens: int, rounds: int) -> list[float]:
            sizes = requests, options.prompt_tokens, new_tokens
            found = [[engine.submit(Engine.seconds, *sizes).result() for engine in engines] for _ in range(rounds)]
            return [min(each) for each in zip(*found, strict=True)]

        for requests in options.requests:
            best(requests, min(options.new_tokens, 8), 1)  # Warms up.
            firsts, lasts = (best(requests, count, options.rounds) for count in (1, options.new_tokens))
            for each, first, last in zip(times, firsts, lasts, strict=True):
                each[requests] = first, last
    return times


def llama_cpp_times(options: argparse.Namespace) -> Times:
    times = {}
    for requests in options.requests:
        sizes = requests, options.prompt_tokens, options.new_tokens, options.rounds
        job = Job(LLAMA_CPP, options.model, None, False, None, "cpu", "float32", *sizes, None, 0, "")
        llama_cpp.check(job)
        if "error" in (found := llama_cpp.measure(job)):
            raise RuntimeError(found["error"])
        times[requests] = min(found["time_to_first_token"]), min(found["end_to_end_time"])
    return times


def report(options: argparse.Namespace, peer: str, theirs: Times, ours: Times) -> None:
    print(f"Tokens a second: {peer}, vLLM with the plug-in, and their ratio")
    for requests in options.requests:
        rates = [
            {
                "prompts": requests * options.prompt_tokens / first,
                "decode": requests * (options.new_tokens - 1) / (last - first),
                "in and out": requests * (options.prompt_tokens + options.new_tokens) / last,
            }
            for first, last in (theirs[requests], ours[requests])
        ]
        cells = (
            f"{name} {old:.0f}, {rates[1][name]:.0f}, {rates[1][name] / old:.2f}x" for name, old in rates[0].items()
        )
        print(f"{requests} requests: {'; '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32], help="default: %(default)s")
    for flag, default in (("--prompt-tokens", 128), ("--new-tokens", 128), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON: changes to a config's fields")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON: arguments of vLLM's LLM")
    options = parser.parse_args()
    if options.new_tokens < 2:
        parser.error("--new-tokens must be at least 2")
    with tempfile.TemporaryDirectory() as folder:
        model = options.model
        if model.endswith(".json"):
            config = AutoConfig.for_model(**json.loads(Path(model).read_text()) | options.config)
            config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
            config.save_pretrained(model := folder)
        if model.endswith(".gguf"):
            report(options, "llama.cpp", llama_cpp_times(options), *vllm_times(model, options, ""))
        else:
            report(options, "vLLM alone", *vllm_times(model, options, "all", ""))


if __name__ == "__main__":
    main()
