"""Answer a prompt with a model."""

import argparse
import io
import json
import sys
from contextlib import nullcontext
from typing import Any

import ferrule
from ferrule.bench.models.text import read_tokens
from ferrule.cli.answer import Answerer, add_answer_arguments, check_answer_arguments, summary
from ferrule.cli.loading import add_loading_arguments, load_model
from ferrule.cli.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loading_arguments(parser)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    add_answer_arguments(parser, new_tokens=128)


def _generate(options: argparse.Namespace) -> dict[str, Any]:
    answerer = Answerer(options, *load_model(options))
    as_chat = not options.raw and answerer.has_template
    if options.system is not None and not as_chat:
        raise ValueError(
            "--system needs a chat template" + (", which --raw skips" if options.raw else ", and the model has none")
        )
    source = sys.stdin if options.prompt == "-" else io.StringIO(options.prompt)
    prompt, ids, is_whole = read_tokens(source, answerer.tokenizer, answerer.context + 1)
    if not is_whole or len(ids) > answerer.context:
        raise ValueError(f"the prompt must have 1 to {answerer.context - 1} tokens for this model, got more")
    if as_chat:
        ids = answerer.chat_ids([{"role": "user", "content": prompt}])
    elif not options.json and 0 < len(ids) < answerer.context:
        print(printable(prompt), end="", flush=True)
    return answerer.answer(ids)[0]


def run(options: argparse.Namespace) -> int:
    check_answer_arguments(options)
    with ferrule.use_backend(options.backend) if options.backend else nullcontext():
        report = _generate(options)
    if options.json:
        print(json.dumps(report))
    else:
        print(flush=True)
        print(summary(report), file=sys.stderr)
    return 0
