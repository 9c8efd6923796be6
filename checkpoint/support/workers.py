"""Running the pieces of one save or restore on several threads."""

from __future__ import annotations

import _thread
import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from checkpoint.support.cleanup import always, guarded

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

# The number of bytes that a job moves, and the function that does it.
Job = tuple[int, Callable[[], Any]]

_MAX_DEFAULT_THREADS = 6  # Each has up to 8 MB in memory, and memory bandwidth runs out.
_STREAMS = 8
_WORTH_A_THREAD = 1 << 20


class Background:
    """A thread that is safe to start and to wait for, even if Ctrl-C interrupts either.

    `threading.Thread` is not. Its `start`, `join` and `is_alive` take locks in Python code, and
    once interrupted they may report a running thread, even the main one, as ended. The interpreter
    does not wait for a `Background` at exit.
    """

    def __init__(self, action: Callable[[], object]) -> None:
        self._action: Callable[[], object] | None = action
        self._process = os.getpid()
        self._decision: dict[str, bool] = {}  # `_run` and `settle_start` race to set "runs".
        self._is_started = self._has_ended = False
        # Only wakes a waiter, which then checks `_has_ended`.
        self._alarm = _thread.allocate_lock()
        self.thread: int | None = None

    def start(self) -> None:
        self._alarm.acquire()
        _thread.start_new_thread(self._run, ())
        self._is_started = True

    def wait_until_running(self) -> None:
        """Wait for the thread to begin, so that a signal sent during `start` is handled here."""
        while not self._decision:
            time.sleep(0.00005)

    def _run(self) -> None:
        try:
            self.thread = _thread.get_ident()
            if self._decision.setdefault("runs", True) and self._action:
                self._action()
        finally:
            # `threading.current_thread`, which logging calls, leaves an entry that nothing removes.
            vars(threading).get("_active", {}).pop(_thread.get_ident(), None)
            self._action = self.thread = None
            self._has_ended = True
            self._alarm.release()

    def settle_start(self) -> None:
        """After an interrupted `start`, make sure that the action either runs or never will."""
        if not self._is_started:
            self._is_started = self._decision.setdefault("runs", False)

    @property
    def is_started(self) -> bool:
        return self._is_started

    @property
    def is_running(self) -> bool:
        """False in a forked child, which does not have its parent's threads."""
        return self._is_started and not self._has_ended and self._process == os.getpid()

    def is_this_thread(self) -> bool:
        # A forked child's threads may reuse the ids of its parent's threads.
        return self.thread == _thread.get_ident() and self._process == os.getpid()

    def wait(self, now_and_then: Callable[[], object] = lambda: None) -> None:
        while self.is_running:
            if self._alarm.acquire(timeout=0.05):
                self._alarm.release()  # Another thread may be waiting too.
            else:
                now_and_then()


class Workers:
    """Runs jobs on several threads, and reports progress from the calling thread only."""

    def __init__(self, options: CheckpointOptions | None = None, threads: int | None = None):
        default = threads or min(os.cpu_count() or 1, _MAX_DEFAULT_THREADS)
        self.threads = (options and options.threads) or default
        # A disk is fastest with several reads waiting, however few the cores are.
        self.streams = (options and options.threads) or max(default, _STREAMS)
        self._progress = options.progress if options else None
        self._done = 0
        self._total = 0
        self._passes = 1

    def expect(self, size: int) -> None:
        self._total += size * self._passes

    @contextlib.contextmanager
    def passes(self, count: int) -> Iterator[None]:
        """Multiply sizes given to `expect` in this block by `count`, so progress ends only once."""
        self._passes = count
        try:
            yield
        finally:
            self._passes = 1

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, max(self._done, self._total))

    def finish(self) -> None:
        """Report that all is done, when some of the expected work turns out not to be needed."""
        if self._done < self._total:
            self.advance(self._total - self._done)

    def outlast_progress_errors(self) -> None:
        """From now on, log and drop a progress callback that raises: the work must not stop."""
        report = self._progress

        def guarded(done: int, total: int) -> None:
            try:
                if report:
                    report(done, total)
            except Exception as error:
                self._progress = None
                logging.getLogger("checkpoint").warning("The progress callback raised %r", error)

        if report:
            import logging

            self._progress = guarded

    @guarded
    def run(self, jobs: Sequence[Job], in_order: bool = False, in_streams: bool = False) -> None:
        """Run all jobs. After a failure or Ctrl-C, no thread is still working when this raises.

        With `in_streams` each thread takes a long stretch of consecutive jobs.

        These are plain threads because an executor refuses work once the interpreter begins to
        exit, which is when a last background save may be running.
        """
        worthwhile = 1 + sum(size for size, _ in jobs) // _WORTH_A_THREAD
        threads = 1 if in_order else self.streams if in_streams else self.threads
        threads = min(threads, len(jobs), worthwhile)
        count = max(threads, 1) if in_streams else 1
        cuts = [len(jobs) * number // count for number in range(count + 1)]
        stretches = [iter(jobs[start:stop]) for start, stop in itertools.pairwise(cuts)]
        failures: list[BaseException] = []
        finished: list[int] = []

        def work(number: int) -> None:
            report = number == 0
            try:
                # A thread that has finished its own stretch helps with the next ones.
                for size, job in itertools.chain(*stretches[number:], *stretches[:number]):
                    if failures:
                        return
                    job()
                    finished.append(size)
                    while report and finished:
                        self.advance(finished.pop())
            except BaseException as error:
                failures.insert(len(failures) if isinstance(error, Exception) else 0, error)

        helpers: list[Background] = []

        def stop() -> None:
            failures.append(InterruptedError())
            _join(helpers, failures)

        always(stop)
        try:
            for number in range(1, threads):
                helpers.append(Background(functools.partial(work, number)))
                # If it cannot start, the other threads do its jobs.
                with contextlib.suppress(RuntimeError):
                    helpers[-1].start()
            work(0)
        except BaseException as error:
            failures.insert(0, error)
        _join(helpers, failures)
        if failures:
            try:
                raise failures[0]
            finally:
                # The error's traceback refers to this list, and that cycle would keep files open.
                failures[:] = [InterruptedError()]
        if finished:
            self.advance(sum(finished))


def _join(helpers: list[Background], failures: list[BaseException]) -> None:
    """Wait for the helpers however often Ctrl-C is pressed, since they use the caller's arrays."""
    while helpers:
        try:
            helpers[-1].settle_start()
            helpers[-1].wait()
            helpers.pop()
        except BaseException as error:
            failures.insert(0, error)
