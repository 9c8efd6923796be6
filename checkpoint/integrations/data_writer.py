"""`DataWriter`: saves a trainer's state as our own objects, for incremental saves."""

from __future__ import annotations

from typing import Any

import attrs

from checkpoint.api.save_and_load import DataCheckpoint
from checkpoint.api.session import Destination, session_of
from checkpoint.formats.bundle.series import OwnSeries
from checkpoint.options import CheckpointOptions, run_write_callbacks
from checkpoint.runs.save_folder import SaveFolder, Staged
from checkpoint.saving.background import SaveQueue, can_run_in_background
from checkpoint.support.cleanup import guarded


class DataWriter:
    """Unlike a `Checkpoint`, it may take a snapshot while earlier ones are still being written."""

    def __init__(self, max_snapshots: int = 1) -> None:
        self.queue = SaveQueue(max_snapshots)
        self._own_series = OwnSeries()
        # A holder is kept for its caches. A signal handler's save in the middle of another one
        # finds none here, and makes its own.
        self._idle_holders: list[DataCheckpoint] = []

    def start_run(self, resumed: SaveFolder | None = None) -> None:
        """Later saves share nothing with those so far, except with the one that is `resumed`."""
        self._own_series = OwnSeries()
        if resumed:
            self._own_series.note_resume(resumed.prefix)

    @guarded
    def save(
        self, value: Any, prefix: str, options: CheckpointOptions, final: str | None = None
    ) -> None:
        """With `enable_async` this returns once `value` has been copied.

        `final` is the prefix that the save has once its staged folder has been committed.
        """
        member = self._own_series.of_trainer(final or prefix)
        if options.enable_async and can_run_in_background():
            self.queue.make_room()
        else:
            self.queue.wait()
        holder = self._idle_holders.pop() if self._idle_holders else DataCheckpoint()
        session_of(holder).queue = self.queue
        holder.hold(value)
        try:
            session_of(holder).save(options, lambda: Destination(prefix, series=lambda *_: member))
        finally:
            holder.hold(None)
            self._idle_holders.append(holder)

    def save_into(self, staged: Staged, value: Any, options: CheckpointOptions) -> None:
        """Save `value` as the one prefix of a staged folder, and commit that."""

        def commit() -> None:
            staged.commit()
            run_write_callbacks(options, staged.target.prefix)

        without_callbacks = attrs.evolve(options, experimental_write_callbacks=None)
        self.save(value, staged.prefix, without_callbacks, staged.target.prefix)
        self.queue.then(commit, staged.target.path)
