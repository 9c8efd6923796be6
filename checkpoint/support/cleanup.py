"""Cleanup that still happens when Ctrl-C strikes inside a `finally` block or before an `__exit__`.

Python can raise KeyboardInterrupt between any two steps, so a `with` block alone can leak a lock.
Each of the library's calls therefore runs under `guarded`, and registers a resource's release with
`always` before acquiring it. The usual `with` blocks stay, and release things on time.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


class _State(threading.local):
    call: list[Callable[[], object]] | None = None


_state = _State()


def current_call() -> object:
    """Return a token for the innermost `guarded` call on this thread, or None outside one."""
    return _state.call


def always(action: Callable[[], object]) -> None:
    """Run `action` when the `guarded` call ends. It must be safe to run twice, or needlessly."""
    if _state.call is not None:
        _state.call.append(action)


def guarded(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        outer, actions = _state.call, cast("list[Callable[[], object]]", [])
        try:
            try:
                _state.call = actions
                return function(*args, **kwargs)
            finally:
                _end(actions, outer)
        finally:
            _end(actions, outer)  # The first attempt may be what was interrupted.

    return wrapper


def outlasting(function: Callable[[], T], is_handed_over: Callable[[], bool]) -> T:
    """Run `function`, whose resources may outlive the current `guarded` call.

    Their cleanup is skipped if, when the call ends, `is_handed_over` says that another thread has
    taken them over.
    """
    outer, actions = _state.call, cast("list[Callable[[], object]]", [])

    def end() -> None:
        if not is_handed_over():
            _end(actions, _state.call)

    always(end)
    try:
        _state.call = actions
        return function()
    finally:
        _state.call = outer


def _end(actions: list[Callable[[], object]], outer: list[Callable[[], object]] | None) -> None:
    while actions:
        count = len(actions)
        # The call's own result or error matters more than a failed cleanup. An error of any other
        # type comes from a signal handler, and must propagate.
        with contextlib.suppress(OSError, ValueError):
            actions[count - 1]()
        del actions[count - 1]  # The action may have registered more.
    _state.call = outer


def guarded_context(
    function: Callable[P, Iterator[T]],
) -> Callable[P, contextlib.AbstractContextManager[T]]:
    """Like `contextmanager`, but closed when the `guarded` call ends if `__exit__` was skipped.

    Otherwise the generator would be closed whenever it is collected, perhaps during the next save.
    """

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        generator = cast("Generator[T, Any, Any]", function(*args, **kwargs))
        always(generator.close)
        return generator

    return contextlib.contextmanager(start)
