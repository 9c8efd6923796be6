"""`Saver`: one `Checkpoint`'s saves, in order, with at most one running in the background."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from checkpoint.distributed.teams import Meeting
from checkpoint.formats.bundle.commit import Bookkeeping
from checkpoint.graph.live.view import ObjectGraphView
from checkpoint.graph.serialization import serialize_graph_view
from checkpoint.options import CheckpointOptions
from checkpoint.saving.save_plan import PreparedSave
from checkpoint.saving.snapshot import Buffers, Snapshot
from checkpoint.storage import absolute
from checkpoint.support.collector import collector_paused
from checkpoint.support.workers import Background, Workers

_running: weakref.WeakSet[Background] = weakref.WeakSet()


class Saver:
    def __init__(self) -> None:
        self._cache: dict[Any, Any] = {}
        self._buffers: Buffers = {}
        self._thread: Background | None = None
        self._failures: list[BaseException] = []
        self._undo: Callable[[], None] | None = None
        weakref.finalize(self, _report_unheard, self._failures, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, ()  # A copy of a Checkpoint has no save of its own under way.

    def sync(self) -> None:
        """Wait for the background save, and raise its failure, once."""
        if self._thread is not None:
            self._thread.wait()
            self._thread = None
        undo, self._undo = self._undo, None
        if self._failures:
            if undo:
                undo()
            raise self._failures.pop()

    def undo_on_failure(self, undo: Callable[[], None]) -> None:
        """Call `undo` if `sync` raises for the last save: at the same point on every rank."""
        self._undo = undo if self._thread else None

    def save(
        self,
        view: ObjectGraphView,
        prefix: str,
        options: CheckpointOptions,
        around: Bookkeeping,
        meeting: Meeting | None,
    ) -> None:
        # An interpreter that is already exiting would not wait for a new thread.
        if not (options.enable_async and threading.main_thread().is_alive()):
            with collector_paused():
                graph = serialize_graph_view(view, cache=self._cache)
                return PreparedSave(graph, prefix, options, meeting).write(around)
        with collector_paused():
            snapshot = Snapshot(self._buffers)
            graph = serialize_graph_view(view, snapshot.stand_in, self._cache)
            snapshot.finish(Workers(attrs.evolve(options, progress=None)))
            self._buffers = snapshot.buffers
            save = PreparedSave(graph, absolute(prefix), options, meeting)
        self._thread = Background(lambda: self._write_in_background(save, around, prefix))
        _wait_at_exit()
        _running.add(self._thread)
        self._thread.start()

    def _write_in_background(self, save: PreparedSave, around: Bookkeeping, prefix: str) -> None:
        try:
            save.write(around)
        except BaseException as error:
            error.add_note(f"This comes from the background save of {prefix}.")
            self._failures.append(error)


@functools.cache
def _wait_at_exit() -> None:
    """Finish saves before the interpreter stops its thread pools, which clients of stores need."""
    import concurrent.futures.thread  # noqa: F401  Its hook must come before ours, to run after.

    def wait() -> None:
        for thread in list(_running):
            thread.wait()

    with contextlib.suppress(RuntimeError):  # The exit has begun.
        threading._register_atexit(wait)  # type: ignore[attr-defined]


def _report_unheard(failures: list[BaseException], process: int) -> None:
    if failures and process == os.getpid():
        logging.getLogger("checkpoint").error("A background save failed: %s", failures[0])
