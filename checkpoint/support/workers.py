"""Running the pieces of one save or restore on several threads."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

# The bytes a job moves, and the job.
Job = tuple[int, Callable[[], Any]]

_MAX_DEFAULT_THREADS = 6  # Each has up to 8 MB in memory, and memory bandwidth runs out.
_WORTH_A_THREAD = 1 << 20


class Background(threading.Thread):
    """A thread that can still be waited for after Ctrl-C.

    `Thread.join` cannot: once interrupted, it marks the running thread as ended, so that later
    joins return at once and the interpreter exits without it.
    """

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__(target=action, daemon=False)
        self._ended = threading.Event()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._ended.set()

    def wait(self) -> None:
        if self.is_alive():
            self._ended.wait()


class Workers:
    """Runs jobs and reports progress, always from the calling thread."""

    def __init__(self, options: CheckpointOptions | None = None, threads: int | None = None):
        default = threads or min(os.cpu_count() or 1, _MAX_DEFAULT_THREADS)
        self.threads = (options and options.threads) or default
        self._progress = options.progress if options else None
        self._done = 0
        self._total = 0
        self._passes = 1

    def expect(self, size: int) -> None:
        self._total += size * self._passes

    @contextlib.contextmanager
    def passes(self, count: int) -> Iterator[None]:
        """Count what is expected in this block `count` times, so that progress ends only once."""
        self._passes = count
        try:
            yield
        finally:
            self._passes = 1

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, max(self._done, self._total))

    def outlast_progress_errors(self) -> None:
        """From here on the work must not stop halfway, so a failing callback is only dropped."""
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

    def run(self, jobs: Sequence[Job], in_order: bool = False) -> None:
        """Run all jobs. After a failure or Ctrl-C, no thread is still working when this raises.

        These are plain threads because an executor refuses work once the interpreter begins to
        exit, which is when a last background save may be running.
        """
        waiting = iter(jobs)
        failures: list[BaseException] = []
        finished: list[int] = []

        def work(report: bool) -> None:
            try:
                for size, job in waiting:
                    if failures:
                        return
                    job()
                    finished.append(size)
                    while report and finished:
                        self.advance(finished.pop())
            except BaseException as error:
                failures.append(error)

        worthwhile = 1 + sum(size for size, _ in jobs) // _WORTH_A_THREAD
        helpers: list[Background] = []
        try:
            for _ in range(0 if in_order else min(self.threads, len(jobs), worthwhile) - 1):
                helpers.append(Background(lambda: work(False)))
                with contextlib.suppress(RuntimeError):  # Fewer threads will do.
                    helpers[-1].start()
            work(True)
        except BaseException as error:
            failures.append(error)
        while helpers:
            try:
                helpers[-1].wait()
                helpers.pop()
            except BaseException as error:
                failures.insert(0, error)
        if failures:
            raise failures[0]
        if finished:
            self.advance(sum(finished))
