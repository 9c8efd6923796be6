"""`BackgroundSave`: a save that is written on another thread while training goes on."""

from __future__ import annotations

import functools
import logging
import operator
import os
import threading
import weakref
from collections.abc import Callable

from checkpoint.errors import UsageError
from checkpoint.storage import locks
from checkpoint.support.cleanup import always, guarded
from checkpoint.support.workers import Background

_running: set[Background] = set()
_exiting: list[bool] = []


class BackgroundSave:
    """If it is dropped with a failure that nobody took, the failure is logged."""

    def __init__(self, write: Callable[[], None], prefix: str, undo: Callable[[], None] | None):
        self._undo = undo
        self._failure: BaseException | None = None
        self._unheard: Callable[[], object] | None = None
        self._thread = Background(functools.partial(self._run, write, prefix))

    def start(self) -> None:
        always(self._thread.settle_start)
        _running.add(self._thread)
        self._thread.start()
        self._thread.wait_until_running()
        if _exiting:  # The exit may have begun, and have looked for running saves, meanwhile.
            self._thread.wait()

    @property
    def is_started(self) -> bool:
        return self._thread.is_started

    def _run(self, write: Callable[[], None], prefix: str) -> None:
        try:
            guarded(write)()
        except BaseException as error:
            error.add_note(f"This comes from the background save of {prefix}.")
            self._failure = error
            # Only now, because a finalizer swallows a Ctrl-C that comes while it runs.
            self._unheard = weakref.finalize(self, _log_unheard, str(error), os.getpid()).detach
        finally:
            _running.discard(self._thread)

    def is_this_thread(self) -> bool:
        return self._thread.is_this_thread()

    def join(self) -> None:
        def refuse_deadlock() -> None:
            if locks.holds_up(self._thread.thread):
                raise UsageError(
                    "this call waits for a background save from inside another save to the same "
                    "folder, as from a signal handler. The background save goes on once that has "
                    "ended. To save on a signal, use SaveOnSignal"
                )

        self._thread.wait(refuse_deadlock)

    def wait(self) -> BaseException | None:
        """Wait for the save to end, and return its failure once that has been undone."""
        self.join()
        if self._unheard:
            self._unheard()
            if self._undo:
                self._undo()
        return self._failure


def can_run_in_background() -> bool:
    """An interpreter that is already exiting would not wait for a new thread."""
    _wait_at_exit()
    return not _exiting


@functools.cache
def _wait_at_exit() -> None:
    """Finish saves before the interpreter stops its thread pools, which clients of stores need."""

    def wait() -> None:
        _exiting.append(True)
        for thread in list(_running):
            thread.wait()

    try:
        # Exit hooks run in reverse order. This import registers the thread pools' hook first, so
        # that ours runs while they still work.
        import concurrent.futures.thread  # noqa: F401

        # The hooks of `atexit` run only after the pools have stopped, and this one is not public.
        operator.attrgetter("_register_atexit")(threading)(wait)
    except RuntimeError:  # The exit has begun.
        _exiting.append(True)


def _log_unheard(failure: str, process: int) -> None:
    if process == os.getpid():
        logging.getLogger("checkpoint").error("A background save failed: %s", failure)
