"""Chat with a model. Each line of standard input is a turn."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import ferrule
from ferrule.cli.answer import Answerer, add_answer_arguments, check_answer_arguments, summary
from ferrule.cli.conversation import Conversation
from ferrule.cli.loading import add_loading_arguments, load_model
from ferrule.cli.terminal import one_line

_HELP = "Type a message. /clear forgets the conversation, Ctrl-C drops an answer, and /exit or Ctrl-D ends the chat."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loading_arguments(parser)
    add_answer_arguments(parser, new_tokens=1024)


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 - `input` then has editing and a history

    print(_HELP, file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _turn(conversation: Conversation, text: str, as_json: bool) -> None:
    report = conversation.answer(text)
    print(json.dumps(report) if as_json else "", flush=True)
    if not as_json:
        print(summary(report), file=sys.stderr)


def run(options: argparse.Namespace) -> int:
    check_answer_arguments(options)
    with ferrule.use_backend(options.backend) if options.backend else nullcontext():
        answerer = Answerer(options, *load_model(options))
        if not answerer.has_template:
            raise ValueError(f"{options.model} has no chat template; ferrule generate continues a text")
        conversation, is_typed = Conversation(answerer), sys.stdin.isatty()
        for line in _typed_lines() if is_typed else sys.stdin:
            text = line.encode("utf-8", "replace").decode("utf-8-sig").strip()
            if text == "/exit":
                break
            try:
                if text == "/clear":
                    conversation = Conversation(answerer)
                elif text:
                    _turn(conversation, text, options.json)
            except (KeyboardInterrupt, ValueError) as error:
                if not is_typed:
                    raise
                print(f"\n{one_line(str(error)) or 'The answer was dropped.'}", file=sys.stderr)
    return 0
