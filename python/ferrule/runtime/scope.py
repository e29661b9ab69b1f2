"""A `with` block that restores the thread's state wherever an interrupt lands."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class _Exit:
    """Python can raise KeyboardInterrupt as `__exit__` starts, before any `try` in it holds.

    The `with` statement looks this method up before it enters, and drops it when the block ends in any way. So the
    method's finaliser can finish an exit that was cut short.
    """

    def __get__(self, scope: Any, kind: Any) -> Callable[..., None]:
        if scope is None:
            return Scope._exit
        method = functools.partial(Scope._exit, scope)
        if not scope._is_open:
            scope._finaliser = weakref.finalize(method, scope._close)
        return method


class Scope(Generic[Value]):
    """Subclasses note the state in `save`, change it in `enter`, and put it back in `restore`.

    `restore` may run twice, and after only a part of `enter`.
    """

    _is_open = False
    _finaliser: "weakref.finalize[Any, Any] | None" = None
    __exit__ = _Exit()

    def save(self) -> None:
        raise NotImplementedError

    def enter(self) -> Value:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def succeed(self) -> None:
        """Follows `restore` if the block raised nothing."""

    def __enter__(self) -> Value:
        self.save()
        self._is_open = True
        try:
            return self.enter()
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        if self._is_open:
            self.restore()
            self._is_open = False

    def _exit(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._close()
        if self._finaliser is not None:
            self._finaliser.detach()  # Python would swallow an interrupt that lands in a finaliser.
        if kind is None:
            self.succeed()
