"""`SaveQueue`: a trainer's saves, and the removals that may only follow their commits."""

from __future__ import annotations

import concurrent.futures
import logging
import os
from collections.abc import Callable
from typing import Any

from checkpoint.api.save_and_load import DataCheckpoint
from checkpoint.options import CheckpointOptions


class _Lane:
    """It holds one snapshot, whose memory its next save uses again."""

    def __init__(self) -> None:
        self.holder, self.prefix = DataCheckpoint(), ""
        self.done: concurrent.futures.Future[None] | None = None

    def is_busy(self) -> bool:
        return self.done is not None and not self.done.done()


class SaveQueue:
    """Actions run in order on one thread. Those that follow a failure are dropped."""

    def __init__(self, max_snapshots: int = 1) -> None:
        self._max_snapshots = max_snapshots
        self._reset()

    def _reset(self) -> None:
        self._lanes = [_Lane() for _ in range(self._max_snapshots)]
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._last: concurrent.futures.Future[None] | None = None
        self._failures: list[BaseException] = []
        self._removals: set[str] = set()
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return SaveQueue, (self._max_snapshots,)  # Lightning pickles its plugins for new processes.

    def save(self, value: Any, prefix: str, options: CheckpointOptions) -> None:
        """With `enable_async` this returns once `value` has been copied."""
        self._raise_failure()
        busy = [lane for lane in self._lanes if lane.is_busy()]
        if len(busy) == len(self._lanes) or any(lane.prefix == prefix for lane in busy):
            self.wait()
        lane = next(lane for lane in self._lanes if not lane.is_busy())
        self._raise_failure()
        lane.holder.hold(value)
        try:
            lane.prefix = lane.holder.write(prefix, options)
        finally:
            lane.holder.hold(None)
            if options.enable_async:
                lane.done = self._submit(lane.holder.sync, even_after_a_failure=True)

    def wait_for_removal_of(self, path: str) -> None:
        """Call this before a name is used again."""
        if path in self._removals:
            self.wait()

    def then(self, action: Callable[[], object], removes: str = "") -> None:
        """Run `action` once every save so far has been committed."""
        if self._last is None or self._last.done() or self._process != os.getpid():
            self._raise_failure()
            action()
        else:
            self._removals.add(removes)
            done = self._submit(action, even_after_a_failure=False)
            done.add_done_callback(lambda _: self._removals.discard(removes))

    def _submit(
        self, action: Callable[[], object], even_after_a_failure: bool
    ) -> concurrent.futures.Future[None]:
        def run() -> None:
            try:
                if even_after_a_failure or not self._failures:
                    action()
            except BaseException as error:
                # The program may end without another call that could raise it.
                logging.getLogger("checkpoint").error("A background save failed: %s", error)
                self._failures.append(error)

        self._last = self._thread.submit(run)
        return self._last

    def wait(self) -> None:
        if self._last is not None and self._process == os.getpid():
            self._last.result()
        self._raise_failure()

    def close(self) -> None:
        """Wait, and free the snapshots. The queue can be used again."""
        try:
            self.wait()
        finally:
            if self._last is None or self._last.done():
                self._thread.shutdown(wait=False)
                self._reset()

    def _raise_failure(self) -> None:
        if self._process != os.getpid():
            self._reset()
        if self._failures:
            if self._last is not None:
                self._last.result()  # What waited for the failed save must see it and be dropped.
            failure = self._failures[0]
            self._failures.clear()
            raise failure
