"""`Schedule`: when a manager's `save` saves, by the step or by the clock."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable
from typing import Any

from checkpoint.errors import UsageError
from checkpoint.graph.live.children import Handed, Lister


def _can_change(counter: Any) -> bool:
    if callable(counter):
        return True
    adapter = Lister().classify(Handed(counter), "keep")[1]
    return not (isinstance(counter, numbers.Number | None) or (adapter and adapter.immutable))


class Schedule:
    def __init__(
        self, step_counter: Any, interval: int | None, seconds: float | None, last_step: int | None
    ) -> None:
        if interval is not None and not _can_change(step_counter):
            raise UsageError(
                "checkpoint_interval needs a step_counter that changes: a Variable, an array or "
                f"a function; found {step_counter!r}"
            )
        if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
            raise UsageError(f"save_interval_secs: expected None or seconds, found {seconds!r}")
        self._step_counter, self.interval, self._seconds = step_counter, interval, seconds
        # The step and the time of the last save or resume.
        self.last: tuple[int | None, float | None] = last_step, None

    def counted_step(self) -> int | None:
        if not _can_change(counter := self._step_counter):
            return None
        return int(counter() if callable(counter) else counter)

    def step(self) -> int | None:
        """Return the step, if saves go by it."""
        return None if self.interval is None else self.counted_step()

    def note_save(self, step: int | None) -> None:
        self.last = step, time.monotonic()

    def is_due(self, check_interval: bool, by_leader: Callable[[bool], bool]) -> bool:
        """`by_leader` gives every rank rank 0's answer, since their clocks differ."""
        step, (last_step, last_time) = self.step(), self.last
        if step is not None and step == last_step:
            return False
        if not check_interval or (step is None and self._seconds is None):
            return True
        if step is not None and (last_step is None or step >= last_step + (self.interval or 0)):
            return True
        if self._seconds is None:
            return False
        return by_leader(last_time is None or time.monotonic() - last_time >= self._seconds)
