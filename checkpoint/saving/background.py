"""`BackgroundSave`: a save that is written on another thread while training goes on."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
import threading
import weakref
from collections.abc import Callable

from checkpoint.support.workers import Background

_running: weakref.WeakSet[Background] = weakref.WeakSet()


class BackgroundSave:
    """If it is dropped with a failure that nobody took, the failure is logged."""

    def __init__(self, write: Callable[[], None], prefix: str) -> None:
        self._failures: list[BaseException] = []
        self._thread = Background(functools.partial(self._run, write, prefix))
        weakref.finalize(self, _log_unheard, self._failures, os.getpid())

    def start(self) -> None:
        _wait_at_exit()
        _running.add(self._thread)
        self._thread.start()

    def _run(self, write: Callable[[], None], prefix: str) -> None:
        try:
            write()
        except BaseException as error:
            error.add_note(f"This comes from the background save of {prefix}.")
            self._failures.append(error)

    def wait(self) -> BaseException | None:
        """Wait for the save to end, and take its failure."""
        self._thread.wait()
        return self._failures.pop() if self._failures else None


def can_run_in_background() -> bool:
    # An interpreter that is already exiting would not wait for a new thread.
    return threading.main_thread().is_alive()


@functools.cache
def _wait_at_exit() -> None:
    """Finish saves before the interpreter stops its thread pools, which clients of stores need."""
    # Exit hooks run in reverse order. This import registers the thread pools' hook first, so that
    # ours runs while they still work.
    import concurrent.futures.thread  # noqa: F401

    def wait() -> None:
        for thread in list(_running):
            thread.wait()

    # The hooks of `atexit` run only after the pools have stopped, and this one is not public.
    register = operator.attrgetter("_register_atexit")(threading)
    with contextlib.suppress(RuntimeError):  # The exit has begun.
        register(wait)


def _log_unheard(failures: list[BaseException], process: int) -> None:
    if failures and process == os.getpid():
        logging.getLogger("checkpoint").error("A background save failed: %s", failures[0])
