"""`SaveQueue`: the one background queue, for saves and for what may only follow their commits."""

from __future__ import annotations

import functools
import logging
import operator
import os
import threading
from collections.abc import Callable

from checkpoint.errors import UsageError
from checkpoint.saving.snapshot import Buffers
from checkpoint.storage import locks
from checkpoint.support import exit_status
from checkpoint.support.cleanup import always, guarded
from checkpoint.support.phrases import some_of
from checkpoint.support.workers import Background

_running: set[Background] = set()
_exiting: list[bool] = []
_unheard: set[Task] = set()  # Those whose failure no call has raised yet.


class Task:
    """One action on a thread of its own. A failure is logged, since a wait may be hours away."""

    def __init__(
        self,
        action: Callable[[], object],
        path: str,
        previous: Task | None,
        is_save: bool,
        undo: Callable[[], None] | None = None,
    ) -> None:
        self.path, self.is_save, self._undo = path, is_save, undo
        self._process = os.getpid()
        self._failure: BaseException | None = None
        self._follows_failure = False
        self.has_begun = False
        self._work: Callable[[], None] | None = functools.partial(self._run, action, previous)
        self.thread = Background(self.run_here)

    @property
    def failure(self) -> BaseException | None:
        """A forked child does not inherit it."""
        return self._failure if self._process == os.getpid() else None

    def start(self) -> None:
        always(self.thread.settle_start)
        _running.add(self.thread)
        self.thread.start()
        self.thread.wait_until_running()
        if _exiting:  # The exit may have begun, and have looked for running saves, meanwhile.
            self.thread.wait()

    def run_here(self) -> None:
        work, self._work = self._work, None
        if work:
            work()

    def _run(self, action: Callable[[], object], previous: Task | None) -> None:
        try:
            self._follows_failure = previous is not None and previous.ends_badly()
            self.has_begun = True
            if self.is_save or not self._follows_failure:
                guarded(action)()
        except BaseException as error:
            error.add_note(f"This comes from the background save of {self.path}.")
            self._failure = error
            _unheard.add(self)
            logging.getLogger("checkpoint").error("A background save failed: %s", str(error))
        finally:
            _running.discard(self.thread)

    def ends_badly(self) -> bool:
        """Wait for the task, and tell whether it or one before it has failed."""
        self.thread.wait()
        return self.failure is not None or self._follows_failure

    def join(self) -> None:
        def refuse_deadlock() -> None:
            if locks.holds_up(self.thread.thread):
                raise UsageError(
                    "this call waits for a background save from inside another save to the same "
                    "folder, as from a signal handler. The background save goes on once that has "
                    "ended. To save on a signal, use SaveOnSignal"
                )

        self.thread.wait(refuse_deadlock)

    def forget_failure(self) -> None:
        """Its traceback leads to the task before, and so would hold all those of a long outage."""
        self._failure = None
        _unheard.discard(self)

    def take_failure(self) -> BaseException | None:
        """Return the failure of a task that has ended, once that has been undone."""
        if self.failure and (undo := self._undo):
            self._undo = None
            undo()
        return self.failure


class SaveQueue:
    """Tasks run one after another. The first failure is raised once, by the next `wait`."""

    def __init__(self, max_snapshots: int = 1) -> None:
        self._max_snapshots = max_snapshots
        self._tasks: list[Task] = []
        self._snapshots: list[Buffers] = []  # The memory of saves that have ended.

    def _running_saves(self) -> int:
        return sum(task.is_save and task.thread.is_running for task in self._tasks)

    def _has_failed(self) -> bool:
        return any(task.failure for task in self._tasks)

    def make_room(self) -> None:
        """Wait until another snapshot may be taken, and raise a failure that is known by now."""
        if self._running_saves() >= self._max_snapshots or self._has_failed():
            self.wait()

    def spare_buffers(self) -> Buffers:
        """Return the memory of a snapshot that has been written, for the next one to use again."""
        return self._snapshots.pop() if self._snapshots else {}

    def add_save(
        self,
        write: Callable[[], None],
        path: str,
        buffers: Buffers,
        undo: Callable[[], None] | None,
    ) -> Task:
        """Return the task, for the caller to start. If it fails, `wait` calls `undo`."""
        spare = self._snapshots

        def write_and_give_back() -> None:
            try:
                write()
            finally:
                spare.append(buffers)

        return self._add(write_and_give_back, path, True, undo)

    @guarded
    def then(self, action: Callable[[], object], path: str) -> None:
        """Run `action`, which changes `path`, if and when every save so far has been committed."""
        if can_run_in_background() and any(task.thread.is_running for task in self._tasks):
            self._add(action, path, False, None).start()
        else:
            self.join()
            if not self._has_failed():
                action()

    def _add(
        self,
        action: Callable[[], object],
        path: str,
        is_save: bool,
        undo: Callable[[], None] | None,
    ) -> Task:
        tasks = [task for task in self._tasks if task.thread.is_running or task.failure]
        task = Task(action, path, tasks[-1] if tasks else None, is_save, undo)
        self._tasks = [*tasks, task]
        return task

    def is_this_thread(self) -> bool:
        return any(task.thread.is_this_thread() for task in self._tasks)

    def join(self) -> None:
        """Wait for every task to end, and leave their failures for `wait`."""
        for task in self._tasks:
            task.join()

    def wait(self) -> None:
        self.join()
        for task in self._tasks:
            if failure := task.take_failure():
                try:
                    raise failure
                except BaseException as raised:
                    if raised is failure:  # After a Ctrl-C instead, the next call must raise it.
                        _unheard.difference_update(self._tasks)
                        self._tasks = []
                    raise

    def wait_for(self, path: str) -> None:
        """Call this before a name is used again, since a task may yet write or remove it."""
        if any(task.path == path and task.thread.is_running for task in self._tasks):
            self.wait()

    def close(self) -> None:
        """Wait, and free the snapshots. The queue can be used again."""
        try:
            self.wait()
        finally:
            self._snapshots = []


class Errand:
    """An action that is asked for again and again. Each run makes up for the failed ones before."""

    def __init__(self, action: Callable[[], object], path: str) -> None:
        self._action, self._path = action, path
        self._last: Task | None = None

    @guarded
    def start(self) -> None:
        previous = self._last
        if previous and previous.thread.is_running and not previous.has_begun:
            return

        def run() -> None:
            if previous:
                previous.forget_failure()
            self._action()

        self._last = task = Task(run, self._path, previous, is_save=True)
        task.start() if can_run_in_background() else task.run_here()

    def finish(self) -> None:
        """Run it once more, wait, and raise the failure."""
        self.start()
        while task := self._last:
            task.join()
            failure = task.failure
            if task is self._last:  # Or else another thread has asked again, and that run decides.
                _unheard.discard(task)
                if failure:
                    raise failure
                return


def can_run_in_background() -> bool:
    """An interpreter that is already exiting would not wait for a new thread."""
    _wait_at_exit()
    return not _exiting


def _has_unheard_failure() -> bool:
    failed = [task.path for task in list(_unheard) if task.failure]
    if failed:
        logging.getLogger("checkpoint").error(
            "The exit status is 1, because the background save of %s failed",
            some_of(sorted(failed)),
        )
    return bool(failed)


@functools.cache
def _wait_at_exit() -> None:
    """Finish saves before the interpreter stops its thread pools, which clients of stores need."""

    def wait() -> None:
        _exiting.append(True)
        for thread in list(_running):
            thread.wait()
        exit_status.fail_child_if(_has_unheard_failure)

    exit_status.fail_if(_has_unheard_failure)
    try:
        # Exit hooks run in reverse order. This import registers the thread pools' hook first, so
        # that ours runs while they still work.
        import concurrent.futures.thread  # noqa: F401

        # The hooks of `atexit` run only after the pools have stopped, and this one is not public.
        operator.attrgetter("_register_atexit")(threading)(wait)
    except RuntimeError:  # The exit has begun.
        _exiting.append(True)
