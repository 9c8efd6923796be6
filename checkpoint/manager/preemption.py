"""A last save when a signal asks the run to stop."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

from checkpoint.distributed.key_prefix import random_key
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import CheckpointError, StorageError, warn
from checkpoint.graph.live.hidden_state import HoldsNoState
from checkpoint.manager.manager import CheckpointManager

_POLL_SECONDS = 0.5
_FAREWELL_SECONDS = 5


class SaveOnSignal(HoldsNoState):
    """Inside this block a signal only asks for a last save, made at the next `step_done()`.

    The process then exits with the status that the signal would have given it. Ranks that save
    together all do so after the same step, whichever of them got the signal.
    """

    def __init__(
        self, manager: CheckpointManager, signals: Iterable[int] = (signal.SIGTERM,)
    ) -> None:
        self._manager = manager
        self._signals = tuple(signals)
        self._received = 0
        self._process = os.getpid()
        self._vote: _Vote | None = None

    def __enter__(self) -> Self:
        self._received = 0
        with contextlib.ExitStack() as undo:
            for number in self._signals:
                previous = signal.signal(number, self._note)
                undo.callback(signal.signal, number, previous or signal.SIG_DFL)
            with self._manager.rendezvous() as rendezvous:
                self._vote = _Vote(rendezvous, lambda: self._received) if rendezvous else None
            self._undo = undo.pop_all()
        return self

    def _note(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # A forked worker must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._received = number

    def step_done(self, checkpoint_number: Any = None) -> None:
        """Call this where the state is consistent. It returns at once unless a signal has come."""
        if received := self._vote.step_done() if self._vote else self._received:
            self._save_and_exit(checkpoint_number, received)

    def __exit__(self, kind: object, failure: BaseException | None, _: object) -> None:
        with self._undo:
            if failure is not None:
                return self._vote.leave(failure) if self._vote else None
            if received := self._vote.finish() if self._vote else self._received:
                self._save_and_exit(None, received)
        # This signal came too late for a save. Pass it on, so that the process still ends.
        if self._received:
            signal.raise_signal(self._received)

    def _save_and_exit(self, checkpoint_number: Any, received: int) -> None:
        try:
            self._manager.checkpoint.sync()
        except CheckpointError as error:
            warn(f"the save before the last one failed: {error}")
        self._manager.save_before_exit(checkpoint_number)
        raise SystemExit(128 + received)


class _Vote:
    """How ranks agree on a last step without waiting for each other at every step.

    A thread on each rank watches for a flag, which a rank raises when it gets a signal. Each then
    reports its count of steps, and holds that still until it hears the highest. One more is a step
    that no rank has passed. Threads do this because a rank may be waiting in a collective.
    """

    def __init__(self, rendezvous: Rendezvous, received: Callable[[], int]) -> None:
        self._rendezvous, self._received = rendezvous, received
        self._flag = rendezvous.agree(
            "calls", lambda: b"SaveOnSignal", random_key().encode
        ).decode()
        self._steps = self._last_step = self._signal = 0
        self._counting = threading.Lock()
        self._wake = threading.Event()
        self._left_by: BaseException | None = None
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def step_done(self) -> int:
        """Return the signal if this is the last step, or else 0."""
        if self._received():
            self._call_now()
        with self._counting:
            if self._failure and self._received():  # A failed vote matters only after a signal.
                raise self._failure
            self._steps += 1
            return self._signal if self._steps == self._last_step else 0

    def finish(self) -> int:
        """Wait until every rank has left the block, and return a signal that any has had."""
        self._call_now()
        if self._failure:
            raise self._failure
        self._rendezvous.agree("calls", bytes)  # A signal during this wait still counts.
        self._hold()
        return self._signal

    def leave(self, failure: BaseException) -> None:
        """Tell the others not to wait for this rank, if they can be told quickly."""
        self._left_by = failure
        self._wake.set()
        self._thread.join(_FAREWELL_SECONDS)

    def _call_now(self) -> None:
        self._wake.set()
        self._thread.join()

    def _watch(self) -> None:
        group = self._rendezvous.group
        try:
            with self._rendezvous.reaching(0):
                while not (self._wake.wait(_POLL_SECONDS) or self._received()):
                    if group.has(self._flag):
                        break
                group.put(self._flag, b"+")
            with self._counting:
                self._hold()
        except Exception as error:
            self._failure = error

    def _hold(self) -> None:
        def highest(votes: list[bytes]) -> bytes:
            return json.dumps(list(map(max, zip(*map(json.loads, votes), strict=True)))).encode()

        def own() -> bytes:
            if self._left_by is not None:
                raise StorageError(f"it left the SaveOnSignal block with {self._left_by!r}")
            return json.dumps([self._steps + 1, self._received()]).encode()

        self._last_step, self._signal = json.loads(self._rendezvous.round(own, highest))
