"""A Jinja sandbox that limits a template's time and the size of what it makes. A template is a stranger's program."""

import functools
import inspect
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ferrule.transformers.templates import sizes

_MAX_SOURCE, _MAX_NODES = 200_000, 30_000
_MAX_INTEGER_BITS = 4096
_CHARACTERS, _CHARACTERS_PER_CHARACTER = 2_000_000, 32
_SECONDS, _SECONDS_PER_VALUE, _SECONDS_PER_CHARACTER = 1.0, 1e-3, 1e-6
_SECONDS_PER_PAIR = 2e-5  # Some templates look through all the messages for each message.


class _Budget:
    """What one rendering may use. It grows with the input."""

    def __init__(self, variables: dict[str, Any]) -> None:
        values = [each for level in sizes.levels(variables) for each in level]
        # Templates pass the conversation around in every turn of a loop, so it is measured once.
        self._known: dict[int, int] = {}
        for each in reversed(values):
            if isinstance(each, (dict, list, tuple)):
                self._known[id(each)] = sizes.size(each, math.inf, self._known)
        given = self._known[id(variables)]
        self._characters = _CHARACTERS + _CHARACTERS_PER_CHARACTER * given
        self._seconds = _SECONDS + _SECONDS_PER_VALUE * len(values) + _SECONDS_PER_CHARACTER * given
        self._seconds += _SECONDS_PER_PAIR * len(variables.get("messages", ())) ** 2
        self._start = time.thread_time()
        self._next_look = time.monotonic() + self._seconds
        self._written = 0

    def check_time(self) -> None:
        # Processor time does not depend on the machine's load, but is slower to read than the clock.
        if time.monotonic() > self._next_look:
            left = self._seconds - (time.thread_time() - self._start)
            if left < 0:
                raise ValueError(f"the chat template runs beyond its limit, {self._seconds:.1f} s for this input")
            self._next_look = time.monotonic() + left

    def allow(self, characters: int) -> None:
        if characters > self._characters:
            raise ValueError(
                f"the chat template makes more text than its limit, {self._characters:,} characters for this input"
            )

    def measure(self, value: Any) -> int:
        self.check_time()
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise ValueError(f"the chat template makes a number beyond its limit, {_MAX_INTEGER_BITS} bits")
        size = len(value) if isinstance(value, str) else sizes.size(value, self._characters, self._known)
        self.allow(size)
        return size

    def write(self, value: Any) -> None:
        self._written += self.measure(value)
        self.allow(self._written)

    def items(self, generator: Iterator[Any]) -> Iterator[Any]:
        total = 0
        for item in generator:
            total += sizes.ITEM + self.measure(item)
            self.allow(total)
            yield item


_budget: ContextVar[_Budget] = ContextVar("template_budget")


# Jinja does not compute a filter that takes the context while it compiles.
@jinja2.pass_context
def _made(_: Any, value: Any) -> Any:
    budget = _budget.get()
    budget.measure(value)
    return budget.items(value) if inspect.isgenerator(value) else value


@jinja2.pass_context
def _written(_: Any, value: Any) -> Any:
    _budget.get().write(value)
    return value


@jinja2.pass_context
def _timed(_: Any, value: Any) -> Any:
    _budget.get().check_time()
    return value


def _through(guard: Callable[..., Any], node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, guard.__name__, [], [], None, None, lineno=node.lineno)


class _Guards(NodeTransformer):
    """Sends what a template makes, writes and loops over through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output):
            node.nodes = [_through(_written, child) for child in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through(_timed, nodes.Const(None))))
            node.test = node.test and _through(_timed, node.test)
        elif isinstance(node, nodes.Concat):  # The operands are measured before they are joined.
            return nodes.Filter(nodes.List(node.nodes), "join", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, (nodes.Compare, nodes.Test)):
            return _through(_timed, node)
        elif isinstance(node, (nodes.List, nodes.Dict, nodes.Add, nodes.Sub)) or _loads_a_new_sequence(node):
            return _through(_made, node)
        return node


def _loads_a_new_sequence(node: nodes.Node) -> bool:
    is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    return is_slice or (isinstance(node, nodes.Tuple) and node.ctx == "load")


def _checked(estimate: sizes.Estimate | None, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments, with lists for the iterators that the estimate has to count."""
    budget = _budget.get()
    if estimate is not None:
        arguments = tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)
    # Jinja passes a loop's variables as a keyword. Sorting the others puts replace's `old` before its `new`.
    names = sorted(keywords.keys() - {"_loop_vars", "_block_vars"}, reverse=True)
    given = [*arguments, *(keywords[name] for name in names)]
    budget.allow(sum(map(budget.measure, given)))
    if estimate is not None:
        budget.allow(estimate(*given))
    return arguments


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    passed = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @jinja2.pass_context
    def limited(context: Any, /, *arguments: Any, **keywords: Any) -> Any:
        first = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}
        arguments = _checked(sizes.FILTERS.get(name), arguments, keywords)
        return _made(context, function(*([first[passed]] if passed else []), *arguments, **keywords))

    return limited


@contextmanager
def _within_budget(variables: dict[str, Any]) -> Iterator[None]:
    token = _budget.set(_Budget(variables))
    try:
        yield
    except RecursionError:
        raise ValueError("the chat template calls itself beyond Python's recursion limit") from None
    finally:
        _budget.reset(token)


class _Template(jinja2.Template):
    def render(self, /, **variables: Any) -> str:  # type: ignore[override]
        return "".join(self.generate(**variables))

    def generate(self, /, **variables: Any) -> Iterator[str]:  # type: ignore[override]
        with _within_budget(variables):
            total = 0
            for block in super().generate(variables):
                total += len(block)  # Filter blocks and call blocks write without an output statement.
                _budget.get().allow(total)
                yield block


class _Sandbox(ImmutableSandboxedEnvironment):
    template_class = _Template
    intercepted_binops = frozenset(sizes.OPERATORS)

    @staticmethod
    def concat(blocks: Any) -> str:  # type: ignore[override]
        return "".join(_budget.get().items(blocks))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        _checked(sizes.OPERATORS[operator], (left, right), {})
        return _made(context, super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        method = function.__wrapped__ if inspect.isfunction(function) and hasattr(function, "__wrapped__") else function
        owner = method.__self__ if inspect.isbuiltin(method) or inspect.ismethod(method) else None
        if isinstance(owner, (str, bytes, int)):
            arguments = _checked(sizes.METHODS.get(function.__name__), (owner, *arguments), keywords)[1:]
        else:
            _checked(None, arguments, keywords)
        return _made(context, super().call(context, function, *arguments, **keywords))


def _limited_clock(strftime_now: Any, format: str) -> str:
    _budget.get().allow(256 * len(format))  # A field can have a width, and Python allows it this much.
    return strftime_now(format)


def compile_template(source: str, like: jinja2.Environment) -> jinja2.Template:
    """The template has the syntax, the filters and the functions of `like`."""
    if len(source) > _MAX_SOURCE:
        raise ValueError(f"the chat template has {len(source):,} characters, and the limit is {_MAX_SOURCE:,}")
    sandbox = _Sandbox(
        trim_blocks=like.trim_blocks,
        lstrip_blocks=like.lstrip_blocks,
        extensions=[type(extension) for extension in like.extensions.values()],
        optimized=False,
    )
    sandbox.filters = {name: _limited_filter(name, function) for name, function in like.filters.items()}
    sandbox.filters |= {guard.__name__: guard for guard in (_made, _written, _timed)}
    sandbox.globals = {name: value for name, value in like.globals.items() if name != "lipsum"}
    sandbox.globals["strftime_now"] = functools.partial(_limited_clock, sandbox.globals["strftime_now"])
    try:
        tree = sandbox.parse(source)
        if (count := sum(1 for _ in tree.find_all(nodes.Node))) > _MAX_NODES:  # Compiling takes time too.
            raise ValueError(f"the chat template has {count:,} syntax nodes, and the limit is {_MAX_NODES:,}")
        return sandbox.from_string(_Guards().visit(tree).set_environment(sandbox))
    except (RecursionError, SyntaxError):  # Python's compiler refuses deep code with the latter.
        raise ValueError("the chat template is nested beyond Python's limit") from None
