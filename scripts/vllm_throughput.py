"""Prints vLLM's throughput with and without the plug-in. A config's JSON file stands for random weights."""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def tokens_a_second(model: str, options: argparse.Namespace, disabled: str) -> list[float]:
    os.environ.update(FERRULE_VLLM_DISABLE=disabled, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM, SamplingParams

    length = options.prompt_tokens + options.new_tokens
    defaults = {"dtype": "bfloat16", "enforce_eager": True, "max_model_len": length, "kv_cache_memory_bytes": 1 << 31}
    weights = {"load_format": "dummy"} if options.model.endswith(".json") else {}
    llm = LLM(model, skip_tokenizer_init=True, **defaults | weights | options.engine)
    greedy = SamplingParams(temperature=0, max_tokens=options.new_tokens, ignore_eos=True, detokenize=False)

    def one_round() -> float:
        prompts = [random.choices(range(3, 250), k=options.prompt_tokens) for _ in range(options.requests)]
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return options.requests * length / (time.perf_counter() - start)

    return [one_round() for _ in range(options.rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for flag, default in (("--requests", 8), ("--prompt-tokens", 256), ("--new-tokens", 64), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON: changes to a config's fields")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON: arguments of vLLM's LLM")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model
        if model.endswith(".json"):
            config = AutoConfig.for_model(**json.loads(Path(model).read_text()) | options.config)
            config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
            config.save_pretrained(model := folder)
        best = {}
        for name, disabled in (("without", "all"), ("with", "")):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rates = process.submit(tokens_a_second, model, options, disabled).result()
            print(f"{name} the plug-in: {', '.join(f'{rate:.0f}' for rate in rates)} tokens a second, in and out")
            best[name] = max(rates)
    print(f"best rounds: {best['with'] / best['without']:.2f}x")


if __name__ == "__main__":
    main()
