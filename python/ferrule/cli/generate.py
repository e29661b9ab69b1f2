"""Answer a prompt with a model."""

import argparse
import json
import math
import sys
import time
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

import ferrule
from ferrule.cli.arguments import add_device_and_backend, add_model_arguments, positive
from ferrule.cli.terminal import ProgressLine, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from standard input")
    parser.add_argument("--max-new-tokens", type=positive, default=128, metavar="N", help="default: %(default)s")
    add_device_and_backend(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample at this temperature (default: greedy)")
    parser.add_argument("--seed", type=int, help="for sampling")


# The prompt, its prefill and a decode step. Tracing them all would slow a small model down.
_TRACED_PUTS = 3


class _Stream:
    """A streamer for `generate`: prints the text as it comes, and notes the times and the kernels."""

    def __init__(self, tokenizer: Any, tracing: ExitStack, prints: bool) -> None:
        self._tokenizer = tokenizer
        self._tracing = tracing
        self.calls = tracing.enter_context(ferrule.trace())
        self._prints = prints
        self._shown: list[int] = []  # A token's text can depend on the one before it.
        self._pending: list[int] = []
        self.text = ""
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == _TRACED_PUTS:
            self._tracing.close()
        if len(self.times) == 1:
            self._shown = ids.flatten().tolist()
        else:
            self._pending += ids.flatten().tolist()
            self._flush(is_last=False)

    def end(self) -> None:
        self._flush(is_last=True)

    def _flush(self, is_last: bool) -> None:
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True) for ids in (self._shown, self._shown + self._pending)
        )
        new = after[len(before) :]
        if not is_last and (not new or after.endswith("\ufffd")):  # Part of a character.
            return
        self._shown, self._pending = self._pending, []
        self.text += new
        if self._prints:
            print(printable(new), end="", flush=True)


def _encode(model: Any, tokenizer: Any, prompt: str, as_chat: bool) -> torch.Tensor:
    if as_chat:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    ids = tokenizer(prompt, add_special_tokens=not as_chat, return_tensors="pt")["input_ids"]
    context = model.config.get_text_config().max_position_embeddings
    if not 0 < ids.shape[1] < context:
        raise ValueError(f"the prompt must have 1 to {context - 1} tokens for this model, got {ids.shape[1]}")
    return ids.to(model.device)


def _load(options: argparse.Namespace) -> tuple[Any, Any]:
    with ProgressLine(quiet=options.json) as progress:
        progress("starting", 0, 1)
        ferrule.models.require_transformers("generate")
        import transformers

        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        device = options.device or ("cpu" if options.backend else None)
        model, tokenizer = ferrule.load(
            options.model,
            gguf_file=options.gguf_file,
            quantize=options.quantize,
            device=device,
            dtype=options.dtype,
            progress=progress,
        )
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer")
    return model, tokenizer


def _generate(options: argparse.Namespace, prompt: str) -> dict[str, Any]:
    model, tokenizer = _load(options)
    as_chat = bool(tokenizer.chat_template) and not options.raw
    ids = _encode(model, tokenizer, prompt, as_chat)
    room = model.config.get_text_config().max_position_embeddings - ids.shape[1]
    greedy = {"do_sample": False, "repetition_penalty": 1.0}
    choice = {"do_sample": True, "temperature": options.temperature} if options.temperature else greedy
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)
    if not as_chat and not options.json:
        print(printable(prompt), end="", flush=True)

    with torch.inference_mode(), ExitStack() as tracing:
        stream = _Stream(tokenizer, tracing, prints=not options.json)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(options.max_new_tokens, room),
            streamer=stream,
            **choice,
        )
    start, first, *later = stream.times
    return {
        "text": stream.text,
        "token_ids": output[0, ids.shape[1] :].tolist(),
        "prompt_tokens": ids.shape[1],
        "new_tokens": 1 + len(later),
        "prefill_tokens_per_second": ids.shape[1] / (first - start),
        "decode_tokens_per_second": len(later) / (later[-1] - first) if later else None,
        "device": str(model.device),
        "backend": "+".join(sorted({call.backend for call in stream.calls})),
        "kernels": sorted({call.kernel for call in stream.calls}),
        "replays": any("replay: " in call.kernel for call in stream.calls),
    }


def _summary(result: dict[str, Any]) -> str:
    variants = sorted({kernel.rpartition(" ")[2] for kernel in result["kernels"] if kernel.endswith(")")})
    rate = result["decode_tokens_per_second"]
    return (
        f"prefill: {result['prompt_tokens']} tokens at {result['prefill_tokens_per_second']:.1f} tokens/s | "
        f"decode: {result['new_tokens']} tokens at {'-' if rate is None else f'{rate:.1f}'} tokens/s | "
        f"back end: {' '.join([result['backend'], *variants])}{', replayed' * result['replays']}"
    )


def run(options: argparse.Namespace) -> int:
    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature must be at least 0, got {options.temperature}")
    prompt = sys.stdin.read() if options.prompt == "-" else options.prompt
    with ferrule.use_backend(options.backend) if options.backend else nullcontext():
        result = _generate(options, prompt.encode("utf-8", "replace").decode())
    if options.json:
        print(json.dumps(result))
    else:
        print(flush=True)
        print(_summary(result), file=sys.stderr)
    return 0
