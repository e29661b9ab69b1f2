"""Makes a tokenizer render its chat templates within limits."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from ferrule.transformers.templates.sandbox import compile_template


def _with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of the function that sees other values for some of its module's names."""
    function = inspect.unwrap(function)
    copy = FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


@functools.lru_cache(maxsize=32)
def _compile(source: str) -> Any:
    return compile_template(source, like=chat_template_utils._compile_jinja_template("").environment)


@functools.cache
def _limited_base() -> type:
    # Transformers has no hook for the compiler. With copies of its two functions, other tokenizers stay as they are.
    render = _with_globals(chat_template_utils.render_jinja_template, _compile_jinja_template=_compile)
    apply = _with_globals(PreTrainedTokenizerBase.apply_chat_template, render_jinja_template=render)
    return type("LimitedTemplates", (PreTrainedTokenizerBase,), {"apply_chat_template": apply})


def _blank(original: type) -> Any:
    return object.__new__(_limited_class(original))


@functools.cache
def _limited_class(original: type) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _blank, (original,), *object.__reduce_ex__(self, 2)[2:]

    # The limited base comes last, so that a class's own apply_chat_template reaches it through super().
    # save_pretrained writes the class's name for AutoTokenizer.
    return type(original.__name__, (original, _limited_base()), {"__reduce_ex__": reduce, "__module__": __name__})


def limit_chat_templates(tokenizer: Any) -> Any:
    """Changes the tokenizer in place, and returns it."""
    if isinstance(tokenizer, PreTrainedTokenizerBase) and not isinstance(tokenizer, _limited_base()):
        tokenizer.__class__ = _limited_class(tokenizer.__class__)
    return tokenizer
