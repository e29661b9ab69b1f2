"""Prints vLLM's throughput with the plug-in, beside vLLM alone or, for a GGUF file, beside llama.cpp.

A config's JSON file stands for random weights.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ferrule.bench.models import llama_cpp
from ferrule.bench.models.job import LLAMA_CPP, Job

# For each number of requests, the seconds to the first tokens and to the last.
Times = dict[int, tuple[float, float]]


def vllm_times(model: str, options: argparse.Namespace, disabled: str) -> Times:
    os.environ.update(FERRULE_VLLM_DISABLE=disabled, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM, SamplingParams

    length = options.prompt_tokens + options.new_tokens
    defaults = {"dtype": "bfloat16", "max_model_len": length, "kv_cache_memory_bytes": 1 << 31}
    weights = {"load_format": "dummy"} if options.model.endswith(".json") else {}
    llm = LLM(model, skip_tokenizer_init=True, **defaults | weights | options.engine)

    def seconds(requests: int, new_tokens: int) -> float:
        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        prompts = [random.choices(range(3, 250), k=options.prompt_tokens) for _ in range(requests)]
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return time.perf_counter() - start

    def median(requests: int, new_tokens: int) -> float:
        return statistics.median(seconds(requests, new_tokens) for _ in range(options.rounds))

    times = {}
    for requests in options.requests:
        seconds(requests, min(options.new_tokens, 8))  # Warms up.
        times[requests] = median(requests, 1), median(requests, options.new_tokens)
    return times


def llama_cpp_times(options: argparse.Namespace) -> Times:
    times = {}
    for requests in options.requests:
        sizes = requests, options.prompt_tokens, options.new_tokens, options.rounds
        job = Job(LLAMA_CPP, options.model, None, False, None, "cpu", "float32", *sizes, None, 0, "")
        llama_cpp.check(job)
        if "error" in (found := llama_cpp.measure(job)):
            raise RuntimeError(found["error"])
        times[requests] = statistics.median(found["time_to_first_token"]), statistics.median(found["end_to_end_time"])
    return times


def in_own_process(model: str, options: argparse.Namespace, disabled: str) -> Times:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(vllm_times, model, options, disabled).result()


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
        is_gguf = model.endswith(".gguf")
        theirs = llama_cpp_times(options) if is_gguf else in_own_process(model, options, "all")
        report(options, "llama.cpp" if is_gguf else "vLLM alone", theirs, in_own_process(model, options, ""))


if __name__ == "__main__":
    main()
