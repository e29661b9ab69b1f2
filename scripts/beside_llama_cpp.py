"""Times GGUF files on the CPU in Ferrule and in llama.cpp, in turns. Needs llama-cpp-python, built natively.

Both take the same random tokens. Decode starts from one token, and llama.cpp's time has no sampling in it.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from llama_cpp import Llama
from transformers import GenerationConfig

import ferrule

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speeds(path: str, rounds: int) -> list[float]:
    """Tokens a second in the best round: llama.cpp's prefill and ours, and then likewise for decode."""
    model, _ = ferrule.load(path, device="cpu")
    model.generation_config = GenerationConfig()  # Greedy, with no token that ends it early.
    threads = torch.get_num_threads()
    peer = Llama(path, n_ctx=PROMPT_TOKENS, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
    ids = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))

    def theirs(batches: list[list[int]]) -> None:
        peer.reset()
        for batch in batches:
            peer.eval(batch)

    def ours(prompt: torch.Tensor, count: int) -> None:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)

    runs = [
        (PROMPT_TOKENS, partial(theirs, ids.tolist())),
        (PROMPT_TOKENS, partial(ours, ids, 1)),
        (NEW_TOKENS, partial(theirs, ids[:, :NEW_TOKENS].T.tolist())),
        (NEW_TOKENS, partial(ours, ids[:, :1], NEW_TOKENS)),
    ]
    table = [[tokens / seconds_of(work) for tokens, work in runs] for _ in range(rounds)]
    return [max(column) for column in zip(*table, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for path in options.files:
        print(repr(path), "prefill {:.1f} and {:.1f}, decode {:.1f} and {:.1f}".format(*speeds(path, options.rounds)))


if __name__ == "__main__":
    main()
