"""One answer of a model, as `generate` and `chat` ask for it and report it."""

import argparse
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

import ferrule
from ferrule.cli.arguments import positive
from ferrule.cli.stream import Stream

_UNLIMITED_CONTEXT = 1 << 20
_ENDINGS = {
    "end": "the answer ended",
    "stop": "ended at a stop string",
    "length": "cut at --max-new-tokens",
    "context": "cut at the end of the context",
}


def _within(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (math.isfinite(value := kind(text)) and least <= value <= most):
            raise argparse.ArgumentTypeError(
                f"must be at least {least}{f' and at most {most}' * (most < math.inf)}, got {text}"
            )
        return value

    return number


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def add_answer_arguments(parser: argparse.ArgumentParser, new_tokens: int) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--max-new-tokens", type=positive, default=new_tokens, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--stop",
        type=_stop_string,
        action="append",
        default=[],
        metavar="TEXT",
        help="end before this text; may repeat",
    )
    parser.add_argument("--temperature", type=float, help="sample at this temperature (default: greedy)")
    parser.add_argument("--top-k", type=_within(int, 0), metavar="K", help="sample among the K best tokens")
    parser.add_argument("--top-p", type=_within(float, 0, 1), metavar="P", help="or those that add up to P")
    parser.add_argument("--min-p", type=_within(float, 0, 1), metavar="P", help="or those at least P times the best")
    parser.add_argument("--repetition-penalty", type=_within(float, 0.01), metavar="X", help="such as 1.1")
    parser.add_argument("--seed", type=int, help="for sampling")
    drafts = parser.add_mutually_exclusive_group()
    drafts.add_argument("--draft-model", metavar="MODEL", help="speculate with a smaller model of the same vocabulary")
    drafts.add_argument("--mtp", action="store_true", help="speculate with the model's own MTP block")
    drafts.add_argument("--lookup", action="store_true", help="speculate with repeats of the text so far")
    parser.add_argument(
        "--drafts", type=positive, default=3, metavar="N", help="tokens in each guess (default: %(default)s)"
    )


def check_answer_arguments(options: argparse.Namespace) -> None:
    if not 0 <= (options.temperature or 0) < math.inf:
        raise ValueError(f"--temperature must be at least 0, got {options.temperature}")


def _choice(options: argparse.Namespace) -> dict[str, Any]:
    """A filter asks for sampling too. What is not given is as the model recommends."""
    filters = {name: value for name in ("top_k", "top_p", "min_p") if (value := vars(options)[name]) is not None}
    penalty = {} if options.repetition_penalty is None else {"repetition_penalty": options.repetition_penalty}
    if options.temperature == 0 or not (options.temperature or filters):
        return {"do_sample": False, "repetition_penalty": 1.0} | penalty
    return (
        {"do_sample": True} | ({"temperature": options.temperature} if options.temperature else {}) | filters | penalty
    )


def _drafting(options: argparse.Namespace, model: Any) -> dict[str, Any]:
    if options.lookup:
        return {"prompt_lookup_num_tokens": options.drafts}
    if options.mtp:
        from ferrule.transformers.modules.mtp import mtp_block_of

        if mtp_block_of(model) is None:
            raise ValueError(f"--mtp: {options.model} has no MTP block that Ferrule can read")
        return {"use_mtp": True, "num_assistant_tokens": options.drafts}
    if options.draft_model is None:
        return {}
    assistant, _ = ferrule.load(options.draft_model, device=model.device, dtype=model.dtype, quantize=options.quantize)
    own, other = (each.config.get_text_config().vocab_size for each in (model, assistant))
    if own != other:
        raise ValueError(f"--draft-model must have the model's vocabulary of {own} tokens, got {other}")
    return {"assistant_model": assistant, "num_assistant_tokens": options.drafts}


class Answerer:
    def __init__(self, options: argparse.Namespace, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self._options = model, tokenizer, options
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_CONTEXT
        self._settings = _choice(options) | _drafting(options, model)
        self.opening = [] if options.system is None else [{"role": "system", "content": options.system}]
        torch.manual_seed(torch.seed() if options.seed is None else options.seed)

    @property
    def has_template(self) -> bool:
        templates = self.tokenizer.chat_template
        return "default" in templates if isinstance(templates, dict) else bool(templates)

    def chat_ids(self, messages: list[dict[str, str]], is_asked: bool = True) -> list[int]:
        chat = self.opening + messages
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=is_asked, return_dict=True)["input_ids"]

    def answer(self, prompt: list[int], cached: int = 0, **named: Any) -> tuple[dict[str, Any], Any]:
        """The report, and the output of `generate`. The first `cached` tokens are in a cache among `named`."""
        if not 0 < len(prompt) < self.context:
            raise ValueError(f"the prompt must have 1 to {self.context - 1} tokens for this model, got {len(prompt)}")
        options, ids = self._options, torch.tensor([prompt], device=self.model.device)
        ends = self.model.generation_config.eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or []
        with torch.inference_mode(), ExitStack() as tracing:
            stream = Stream(self.tokenizer, ends, tracing, prints=not options.json, stops=options.stop)
            output = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(options.max_new_tokens, self.context - len(prompt)),
                streamer=stream,
                return_dict_in_generate=True,
                **({"stopping_criteria": [stream.has_stopped]} if options.stop else {}),
                **self._settings | named,
            )
        new = output.sequences[0, len(prompt) :].tolist()
        cut = "length" if len(new) >= options.max_new_tokens else "context"
        start, first, last = stream.times[0], stream.times[1], stream.times[-1]
        report = {
            "text": stream.text,
            "token_ids": new,
            "finish_reason": "stop" if stream.met_stop else "end" if new[-1] in ends else cut,
            "prompt_tokens": len(prompt),
            "cached_tokens": cached,
            "new_tokens": len(new),
            "prefill_tokens_per_second": (len(prompt) - cached) / (first - start),
            "decode_tokens_per_second": (len(new) - 1) / (last - first) if last > first else None,
            "device": str(self.model.device),
            "backend": "+".join(sorted({call.backend for call in stream.calls})),
            "kernels": sorted({call.kernel for call in stream.calls}),
            "replays": any("replay: " in call.kernel for call in stream.calls),
        }
        return report, output


def summary(report: dict[str, Any]) -> str:
    variants = sorted({kernel.rpartition(" ")[2] for kernel in report["kernels"] if kernel.endswith(")")})
    rate, cached = report["decode_tokens_per_second"], report["cached_tokens"]
    return (
        f"{_ENDINGS[report['finish_reason']]} | "
        f"prefill: {report['prompt_tokens'] - cached} tokens at {report['prefill_tokens_per_second']:.1f} tokens/s"
        f"{f', after {cached} cached' * bool(cached)} | "
        f"decode: {report['new_tokens']} tokens at {'-' if rate is None else f'{rate:.1f}'} tokens/s | "
        f"back end: {' '.join([report['backend'], *variants])}{', replayed' * report['replays']}"
    )
