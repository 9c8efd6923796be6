"""`Run`: a manager's saves, in its folder and in its mirror."""

from __future__ import annotations

import contextlib
import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Set

from checkpoint.errors import StorageError, UsageError, storage_errors, warn
from checkpoint.formats.bundle.commit import Bookkeeping
from checkpoint.formats.bundle.finite_check import Review
from checkpoint.options import CheckpointOptions
from checkpoint.runs import finiteness, retention
from checkpoint.runs.history import SaveRecord, history_of
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.mirror import Mirror
from checkpoint.runs.records import Records
from checkpoint.runs.rotation import Recording, Rotation
from checkpoint.runs.saves import Kept, Save
from checkpoint.storage import pathnames, storage_for
from checkpoint.support.cleanup import guarded_context
from checkpoint.support.phrases import some_of


class Run:
    def __init__(
        self,
        directory: str,
        series: str,
        rotation: Rotation,
        mirror: Mirror | None,
        options: CheckpointOptions,
    ) -> None:
        """`directory` is the folder as the user spelt it, and `series` the name before numbers."""
        self.directory, self.series = directory, series
        self.rotation, self.mirror = rotation, mirror
        self.storage = storage_for(rotation.folder, options)
        self._finiteness = finiteness.Finiteness()
        self.of_earlier_run: Set[str] | None = None  # The first save that goes ahead decides.

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return storage_errors(f"read {self.directory}")

    def records(self) -> Records:
        return self.rotation.records(self.storage)

    def is_in_mirror(self, save: Save) -> bool:
        return self.mirror is not None and self.mirror.has(save)

    def shown(self, save: Save) -> str:
        folder = self.mirror.directory if self.mirror and self.mirror.has(save) else self.directory
        return pathnames.join(folder, save.name)

    def names_in_folder(self) -> set[str]:
        with self.reading():
            records = Records(self.storage, self.rotation.folder)
            saves = Listing(self.storage, records.folder).prefixes(records, self.series)
            return {save.name for save in committed(saves)}

    def _in_folder(self) -> Iterator[Save]:
        return self.rotation.saves(self.storage, self.series)

    def saves(self) -> Iterator[Save]:
        """Yield the saves, newest first, each before its copy. Call it while `reading`."""
        return _merged(self._in_folder(), self._mirrored_now())

    def distinct_saves(self) -> list[Save]:
        """Return the saves that are there, with copies only for those lost or damaged."""
        chosen: dict[str, Save] = {}
        for save in committed(self.saves()):
            if (first := chosen.setdefault(save.name, save)).kept is Kept.DAMAGED:
                chosen[save.name] = save if save.time == first.time else first
        return list(chosen.values())

    def history(self) -> list[SaveRecord]:
        history = history_of(self.records(), self.directory)
        if self.mirror and self._mirrored_now():
            here = {save.identity for save, _ in history}
            records = self.mirror.rotation.records(self.mirror.storage)
            copies = [
                each
                for each in history_of(records, self.mirror.directory)
                if each[0].identity not in here
            ]
            history = list(heapq.merge(copies, history, key=lambda each: each[0].time))
        return [record for _, record in history]

    def known_saves(self) -> Iterator[Save]:
        """Like `saves`, for a save under way, which must neither wait for the mirror nor fail."""
        return committed(_merged(self._in_folder(), self.mirrored_at_start()))

    def named(self, name: str) -> Save | None:
        """Return the save that a new one of this name would replace."""
        copies = (save for save in self.mirrored_at_start() if save.name == name)
        return self.records().named(name) or next(copies, None)

    def mirrored_at_start(self) -> list[Save]:
        return self.mirror.first_seen(self.series) if self.mirror else []

    def _mirrored_now(self) -> list[Save]:
        try:
            return self.mirror.saves(self.series) if self.mirror else []
        except StorageError as error:
            # With no save in the folder, to go on would be to start afresh on an error's word.
            if next(committed(self._in_folder()), None) is None:
                raise
            warn(f"{error}; only the saves in {self.directory} count")
            return []

    def holds(self, path: str, name: str) -> bool:
        """Tell whether `path` lies where the save `name` does, in the folder or the mirror."""
        place = pathnames.dirname(path)
        for folder in [
            self.rotation.folder,
            *([self.mirror.rotation.folder] if self.mirror else []),
        ]:
            if pathnames.is_same_folder(place, pathnames.dirname(pathnames.join(folder, name))):
                return True
        return False

    def keep_for_good(self, names: Iterable[str], reason: Kept) -> None:
        reasons = dict.fromkeys(names, reason)
        self.rotation.kept_for_good = {**reasons, **self.rotation.kept_for_good}
        if self.mirror:
            self.mirror.rotation.kept_for_good = self.rotation.kept_for_good

    def note_damage(self, save: Save) -> None:
        rotation = self.mirror.rotation if self.mirror and self.mirror.has(save) else self.rotation
        rotation.damaged |= {save.name}

    def recording(
        self, save: Save, options: CheckpointOptions, afterwards: Callable[[], None]
    ) -> tuple[Bookkeeping, Review]:
        """Return what records a new save. With several ranks, only the leader calls those."""
        recordings: list[Recording] = []
        warnings: list[str] = []

        @guarded_context
        def bookkeeping() -> Iterator[None]:
            storage = storage_for(self.rotation.folder, options)
            is_milestone = retention.is_milestone(save.name, self.rotation.keep_every)
            kept = Kept.MILESTONE if is_milestone else None  # The announcement must say so.
            timed = save._replace(time=self._now(), nonfinite=0, kept=kept)
            recordings.append(Recording(self.rotation, storage, timed))
            with recordings[0].around_writing():
                yield
            afterwards()
            for text in warnings:
                warn(text)

        def review(nonfinite: set[str]) -> None:
            if nonfinite:
                with self.reading():
                    warnings.extend(self._judge(recordings[0], nonfinite, options))

        return bookkeeping, review

    def _now(self) -> float:
        """A mirror orders saves by time, and the last machine's clock may have been ahead."""
        newest = max((save.time for save in self.mirrored_at_start()), default=0.0)
        if self.mirror:
            newest = max([newest, *(save.time for save in self.records().saves)])
        return max(time.time(), newest + 1e-3) if newest else time.time()

    def _judge(
        self, recording: Recording, nonfinite: set[str], options: CheckpointOptions
    ) -> list[str]:
        earlier = [s for s in self.known_saves() if s.name not in (self.of_earlier_run or ())]
        save, finite, also_turned, damaged = self._finiteness.judge(
            recording.save, nonfinite, earlier, options
        )
        problem = f"{some_of(save.turned)} turned NaN or infinite"
        if finite and finite.name == save.name:
            raise UsageError(
                f"{problem}, and this save would overwrite the last finite one, "
                f"{self.shown(finite)}. Nothing was saved; give it another number"
            )
        for other in damaged:
            if other.name != save.name:
                self.note_damage(other)
        recording.revise(save, also_turned)
        if not save.turned:
            self._finiteness.note(save, nonfinite)
        if not save.turned or (earlier and earlier[0].turned):  # Only the first to turn warns.
            return []
        if finite is None:
            return [f"{problem} in {self.shown(save)}"]
        return [
            f"{problem} in {self.shown(save)}. The last finite save, {self.shown(finite)}, is kept "
            "until the run is finite again"
        ]


def _merged(saves: Iterable[Save], copies: list[Save]) -> Iterator[Save]:
    """A save that has no time on record counts as older than any copy."""
    return (
        heapq.merge(saves, copies, key=lambda save: save.time, reverse=True)
        if copies
        else iter(saves)
    )
