"""`DataWriter`: saves a trainer's state, again and again, through one background queue."""

from __future__ import annotations

from typing import Any

from checkpoint.api.save_and_load import DataCheckpoint
from checkpoint.api.session import Destination, session_of
from checkpoint.options import CheckpointOptions
from checkpoint.saving.background import SaveQueue, can_run_in_background
from checkpoint.support.cleanup import guarded


class DataWriter:
    """Unlike a `Checkpoint`, it may take a snapshot while earlier ones are still being written."""

    def __init__(self, max_snapshots: int = 1) -> None:
        self._max_snapshots, self.queue = max_snapshots, SaveQueue(max_snapshots)
        # A holder is kept for its caches. A signal handler's save in the middle of another one
        # finds none here, and makes its own.
        self._idle_holders: list[DataCheckpoint] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return DataWriter, (self._max_snapshots,)  # Lightning pickles plugins for new processes.

    @guarded
    def save(self, value: Any, prefix: str, options: CheckpointOptions) -> None:
        """With `enable_async` this returns once `value` has been copied."""
        if options.enable_async and can_run_in_background():
            self.queue.make_room()
        else:
            self.queue.wait()
        holder = self._idle_holders.pop() if self._idle_holders else DataCheckpoint()
        session_of(holder).queue = self.queue
        holder.hold(value)
        try:
            session_of(holder).save(options, lambda: Destination(prefix))
        finally:
            holder.hold(None)
            self._idle_holders.append(holder)
