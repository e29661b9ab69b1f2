"""Answer a prompt with a model."""

import argparse
import io
import json
import math
import sys
from contextlib import ExitStack, nullcontext
from typing import Any, TextIO

import torch

import ferrule
from ferrule.bench.models.text import read_tokens
from ferrule.cli.arguments import add_device_and_backend, add_model_arguments, positive
from ferrule.cli.stream import Stream
from ferrule.cli.terminal import ProgressLine, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from standard input")
    parser.add_argument("--max-new-tokens", type=positive, default=128, metavar="N", help="default: %(default)s")
    add_device_and_backend(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample at this temperature (default: greedy)")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument(
        "--cpu-experts",
        type=int,
        metavar="N",
        help="keep the experts of N layers on the CPU (default: those that the GPU has no room for)",
    )
    drafts = parser.add_mutually_exclusive_group()
    drafts.add_argument("--draft-model", metavar="MODEL", help="speculate with a smaller model of the same vocabulary")
    drafts.add_argument("--mtp", action="store_true", help="speculate with the model's own MTP block")
    drafts.add_argument("--lookup", action="store_true", help="speculate with repeats of the text so far")
    parser.add_argument(
        "--drafts", type=positive, default=3, metavar="N", help="tokens in each guess (default: %(default)s)"
    )


def _read_prompt(source: TextIO, tokenizer: Any, context: int) -> str:
    prompt, _, is_whole = read_tokens(source, tokenizer, context)
    if not is_whole:
        raise ValueError(f"the prompt must have 1 to {context - 1} tokens for this model, got more")
    return prompt


def _encode(tokenizer: Any, prompt: str, as_chat: bool, context: int) -> torch.Tensor:
    if as_chat:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(prompt)["input_ids"]
    if not 0 < len(ids) < context:
        raise ValueError(f"the prompt must have 1 to {context - 1} tokens for this model, got {len(ids)}")
    return torch.tensor([ids])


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
            cpu_experts=options.cpu_experts,
            progress=progress,
        )
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer")
    return model, tokenizer


def _draft_options(options: argparse.Namespace, model: Any) -> dict[str, Any]:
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


def _generate(options: argparse.Namespace) -> dict[str, Any]:
    model, tokenizer = _load(options)
    templates = tokenizer.chat_template
    as_chat = not options.raw and ("default" in templates if isinstance(templates, dict) else bool(templates))
    context = model.config.get_text_config().max_position_embeddings
    prompt = _read_prompt(sys.stdin if options.prompt == "-" else io.StringIO(options.prompt), tokenizer, context)
    ids = _encode(tokenizer, prompt, as_chat, context).to(model.device)
    ends = model.generation_config.eos_token_id
    greedy = {"do_sample": False, "repetition_penalty": 1.0}
    choice = {"do_sample": True, "temperature": options.temperature} if options.temperature else greedy
    choice |= _draft_options(options, model)
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)
    if not as_chat and not options.json:
        print(printable(prompt), end="", flush=True)

    with torch.inference_mode(), ExitStack() as tracing:
        stream = Stream(tokenizer, [ends] if isinstance(ends, int) else ends or [], tracing, prints=not options.json)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(options.max_new_tokens, context - ids.shape[1]),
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
    with ferrule.use_backend(options.backend) if options.backend else nullcontext():
        result = _generate(options)
    if options.json:
        print(json.dumps(result))
    else:
        print(flush=True)
        print(_summary(result), file=sys.stderr)
    return 0
