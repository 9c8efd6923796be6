"""`Rotation`: recording a manager's saves in its folder, and deleting those no longer wanted."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from checkpoint.errors import storage_errors, warn
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.runs import retention
from checkpoint.runs.listing import Listing
from checkpoint.runs.notes import NewerNotes, Note
from checkpoint.runs.records import Records
from checkpoint.runs.saves import Save
from checkpoint.storage import Storage
from checkpoint.support.cleanup import guarded_context

# Beyond this many saves, a manager that keeps all no longer looks for those deleted by hand.
_WORTH_PRUNING = 20


class Settings(NamedTuple):
    max_to_keep: int | None
    preserve_every: float  # Seconds, or 0.
    keep_best: int | None  # None for this and the next: as the folder remembers.
    best_mode: str | None


class Rotation:
    def __init__(self, folder: str, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._first_preserved = time.time() - 1
        self._last_records: Records | None = None
        self.damaged: frozenset[str] = frozenset()
        self.kept_for_good: frozenset[str] = frozenset()

    def records(self, storage: Storage) -> Records:
        """Return the records as they are now, to read."""
        self._last_records = records = self._fresh_records(storage)
        return records

    def _fresh_records(self, storage: Storage) -> Records:
        records = Records(storage, self._folder, self._first_preserved, self._last_records)
        if isinstance(records.notes_damage, NewerNotes):
            raise records.notes_damage
        if records.notes_damage:
            warn(f"{records.notes_damage}, so every checkpoint now in the folder is kept")
        if records.state_damage:
            warn(
                f"{records.state_damage}; the checkpoints now in the folder are kept, and a save "
                "will replace it"
            )
        records.best_mode = self._settings.best_mode or records.best_mode
        if self._settings.keep_best is not None:
            records.keep_best = int(self._settings.keep_best)
        return records

    @guarded_context
    def _locked(self, storage: Storage) -> Iterator[Records]:
        with storage_errors(f"write to {self._folder}"):
            storage.make_folder(self._folder)
            with storage.lock(self._folder):
                records = self._fresh_records(storage)
                yield records
                self._last_records = records  # Only now is it known to agree with the files.

    @guarded_context
    def recording(self, storage: Storage, name: str, metric: float | None) -> Iterator[None]:
        """Surround the writing of the save `name`."""
        note = None
        try:
            with self._locked(storage) as records:
                for kept in sorted(self.kept_for_good):
                    records.preserve(kept)
                if records.has_taken_over:  # What it would have deleted may be the room we need.
                    self.rotate(records, None)
                note = Note(name, time.time(), metric, True, records.index_time(name))
                records.write_notes([*records.notes, note])
            yield
        except BaseException:
            with contextlib.suppress(OSError), self._locked(storage) as records:
                if note and not records.committed(note):
                    records.write_notes([other for other in records.notes if other != note])
            raise
        with self._locked(storage) as records:
            self.rotate(records, Save(name, note.time, metric))

    def rotate(self, records: Records, new: Save | None) -> None:
        # A damaged save takes no place among those kept. Its files stay, for whoever can mend them.
        left_out = self.damaged | ({new.name} if new else set())
        saves = [save for save in records.saves if save.name not in left_out]
        if new and records.exists(new.name):  # Another manager may have rotated it out already.
            saves.append(new)
        if self._settings.max_to_keep or len(saves) <= _WORTH_PRUNING:
            saves = self._delete_unwanted(records, saves)
        records.saves = saves
        if saves:
            records.write_state(saves)
        records.write_notes(records.settled_notes(new.name if new else None))

    def _policies(self, records: Records) -> list[retention.Policy]:
        """Return the rules that keep a save in the rotation."""
        return [
            retention.latest(self._settings.max_to_keep),
            retention.best(records.keep_best, records.best_mode),
        ]

    def _delete_unwanted(self, records: Records, saves: list[Save]) -> list[Save]:
        """Return the saves that stay in the rotation. As in the state file, the oldest is first."""
        listing = Listing(records.storage, self._folder)
        present = [save for save in reversed(saves) if listing.has_prefix(save.name)]
        kept, others = retention.split(present, *self._policies(records))
        # A save that is preserved leaves the rotation, so nothing deletes it later either.
        spaced = retention.spaced(self._settings.preserve_every, records.last_preserved)
        preserved, _ = retention.split(others, spaced)
        spared = {save.name for save in kept + preserved}
        # One that has lost its index may still have data files.
        if doomed := [save for save in saves if save.name not in spared]:
            # The new save is named before any goes, and those stay listed until they are gone.
            records.write_state(saves)
            for save in doomed:
                remove_bundle(records.storage, records.path(save.name))
        if preserved:
            records.last_preserved = preserved[0].time
        return kept[::-1]
