"""Waiting for events around a run: new checkpoints, and the signal to stop."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from checkpoint.errors import CheckpointError, warn
from checkpoint.graph.unseen import HoldsNoState
from checkpoint.manager.manager import CheckpointManager
from checkpoint.options import CheckpointOptions
from checkpoint.reading import latest_checkpoint
from checkpoint.storage import PathArg

_POLL_SECONDS = 1.0


def checkpoints_iterator(
    checkpoint_dir: PathArg,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
    options: CheckpointOptions | None = None,
) -> Iterator[str]:
    """Yield the newest checkpoint of a folder each time it changes; a slow consumer skips some.

    After `timeout` seconds without a new one it ends, unless `timeout_fn` returns False.
    """
    last = None
    waiting_since = time.monotonic()
    while True:
        latest = latest_checkpoint(checkpoint_dir, options=options)
        now = time.monotonic()
        if latest not in (None, last):
            assert latest is not None
            yield (last := latest)
            time.sleep(max(now + min_interval_secs - time.monotonic(), 0))
            waiting_since = time.monotonic()
        elif timeout is None or now < waiting_since + timeout:
            left = _POLL_SECONDS if timeout is None else waiting_since + timeout - now
            time.sleep(min(left, _POLL_SECONDS))
        elif timeout_fn is None or timeout_fn():
            return
        else:
            waiting_since = now


class SaveOnSignal(HoldsNoState):
    """Inside this block a signal only asks for a last save, made at the next `step_done()`.

    The process then exits with the status that the signal would have given it.
    """

    def __init__(
        self, manager: CheckpointManager, signals: Iterable[int] = (signal.SIGTERM,)
    ) -> None:
        self._manager = manager
        self._signals = tuple(signals)
        self._previous: dict[int, Any] = {}
        self._received = 0
        self._process = os.getpid()

    def __enter__(self) -> Self:
        for number in self._signals:
            self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # A forked worker must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._received = number

    def step_done(self, checkpoint_number: Any = None) -> None:
        """Call this where the state is consistent. It returns at once unless a signal has come."""
        if self._received:
            try:
                self._manager.sync()
            except CheckpointError as error:
                warn(f"the save before the last one failed: {error}")
            self._manager._save(checkpoint_number, False, None, None, may_replace=False)
            self._manager.sync()
            raise SystemExit(128 + self._received)

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self.step_done()
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
