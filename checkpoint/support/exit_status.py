"""Giving a failing status to a program that is ending, for which Python has no call of its own."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Callable


def fail_if(has_failed: Callable[[], bool]) -> None:
    """Ask `has_failed` at exit, once the program's threads have ended."""
    atexit.register(lambda: _fail_last_of_all() if has_failed() else None)


def _fail_last_of_all() -> None:
    """Other exit hooks have yet to run and files to be flushed, so C's own exit does the rest."""
    import ctypes

    with contextlib.suppress(AttributeError, OSError, TypeError):  # Windows has no such call.
        library = ctypes.CDLL(None)
        if library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None) == 0:
            return
    atexit.register(id, _FailsWhenDropped())


class _FailsWhenDropped:
    """Python drops the arguments of its exit hooks once all the hooks have run."""

    def __del__(self) -> None:
        for file in gc.get_objects():
            if issubclass(type(file), io.IOBase):
                with contextlib.suppress(Exception):
                    file.flush()
        _flush()
        os._exit(1)


def fail_child_if(has_failed: Callable[[], bool]) -> None:
    """For a hook of `threading`, the only kind that multiprocessing's forked children run."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and has_failed():
        _flush()
        raise SystemExit(1)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
