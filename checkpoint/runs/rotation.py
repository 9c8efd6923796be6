"""`Rotation`: recording a manager's saves in its folder, and deleting those no longer wanted."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Set
from typing import Any

from checkpoint.errors import storage_errors, warn
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.runs import retention
from checkpoint.runs.listing import Listing
from checkpoint.runs.notes import NewerNotes, Note
from checkpoint.runs.records import Records
from checkpoint.runs.retention import Rules
from checkpoint.runs.saves import Kept, Save
from checkpoint.storage import Storage
from checkpoint.support.cleanup import guarded_context

# Beyond this many saves, a manager that keeps all no longer looks for those deleted by hand.
_WORTH_PRUNING = 20


class Rotation:
    def __init__(self, folder: str, given: Mapping[str, Any], keep_every: int | None) -> None:
        """`given` has fields of `Rules`. The others are as the folder remembers them."""
        self.folder, self.given, self.keep_every = folder, given, keep_every
        self.usual_rules = Rules()  # For a folder that remembers none.
        self._first_preserved = time.time() - 1
        self._last_records: Records | None = None
        # What the manager has learnt, and its next save will record.
        self.damaged: frozenset[str] = frozenset()
        self.kept_for_good: Mapping[str, Kept] = {}
        self.mirror_has_earlier_run = False

    def saves(self, storage: Storage, series: str) -> Iterator[Save]:
        """Yield the saves in the folder, newest first."""
        for save in Listing(storage, self.folder).prefixes(self.records(storage), series):
            yield save._replace(kept=Kept.DAMAGED) if save.name in self.damaged else save

    def records(self, storage: Storage) -> Records:
        """Return the records as they are now, to read."""
        self._last_records = records = self._fresh_records(storage)
        return records

    def _fresh_records(self, storage: Storage) -> Records:
        records = Records(storage, self.folder, self._first_preserved, self._last_records)
        if isinstance(records.notes_damage, NewerNotes):
            raise records.notes_damage
        if records.notes_damage:
            warn(f"{records.notes_damage}, so every checkpoint now in the folder is kept")
        if records.state_damage:
            warn(
                f"{records.state_damage}; the checkpoints now in the folder are kept, and a save "
                "will replace it"
            )
        remembered = records.rules if records.has_notes else self.usual_rules
        records.rules = remembered._replace(**self.given)
        return records

    @guarded_context
    def locked(self, storage: Storage) -> Iterator[Records]:
        """Yield the records to change. The block must write what it changes."""
        with storage_errors(f"write to {self.folder}"):
            storage.make_folder(self.folder)
            with storage.lock(self.folder):
                records = self._fresh_records(storage)
                yield records
                self._last_records = records  # Only now is it known to agree with the files.

    def rotate(self, records: Records, new: Save | None, by_time: bool = False) -> None:
        """Record a save that has been committed, and delete those that no rule keeps."""
        # A damaged save takes no place among those kept. Its files stay, for whoever can mend them.
        if self.damaged:
            damaged = (
                save for save in (*records.set_aside, *records.saves) if save.name in self.damaged
            )
            records.take_out([save._replace(kept=Kept.DAMAGED) for save in damaged])
        if new and records.exists(new.name):  # Another manager may have rotated it out already.
            records.add(new, by_time)
        if self.keep_every:
            records.mark_milestones(self.keep_every)
        if records.rules.max_to_keep or len(records.saves) <= _WORTH_PRUNING:
            self._delete_unwanted(records)
        if records.saves:
            records.write_state()
        records.settle_announced(new)
        records.write_notes()

    def _delete_unwanted(self, records: Records) -> None:
        listing = Listing(records.storage, self.folder)
        records.set_aside = [save for save in records.set_aside if listing.has_prefix(save.name)]
        staying, preserved = spared(records, listing, records.rules)
        spared_names = staying.keys() | {save.name for save in preserved}
        # One that has lost its index may still have data files.
        if doomed := [save for save in records.saves if save.name not in spared_names]:
            # The new save is named before any goes, and those stay listed until they are gone.
            records.write_state()
            for save in doomed:
                remove_bundle(records.storage, records.path(save.name))
        # A save that is preserved leaves the rotation, so nothing deletes it later either.
        records.take_out(preserved)
        records.saves = [save for save in records.saves if save.name in staying]
        spaced = retention.spaced(records.rules.preserve_every, records.last_preserved)
        records.last_preserved = max(
            (s.time for s in spaced(preserved)), default=records.last_preserved
        )


def spared(
    records: Records, listing: Listing, rules: Rules
) -> tuple[dict[str, list[str]], list[Save]]:
    """Return why each save that stays in the rotation does, and those that leave it for good."""
    present = [save for save in reversed(records.saves) if listing.has_prefix(save.name)]
    there = [save for save in records.newest_first() if listing.has_prefix(save.name)]
    reasons = retention.why_in_rotation(present, there, rules)
    for name in _being_replaced(records) & reasons.keys():
        reasons[name] = reasons[name] or ["being replaced"]
    leaving = [save for save in present if not reasons[save.name]]
    staying = {name: why for name, why in reasons.items() if why}
    return staying, retention.kept_for_good(leaving, rules, records.last_preserved)


def _being_replaced(records: Records) -> Set[str]:
    """In a bucket, to delete such a name would delete the upload that is to take its place."""
    newest = max((save.time for save in records.saves), default=0.0)
    return {note.save.name for note in records.announced if note.save.time > newest}


class Recording:
    """The bookkeeping of one save: it is announced, written, committed and then listed."""

    def __init__(self, rotation: Rotation, storage: Storage, save: Save, is_copy: bool = False):
        self._rotation, self._storage, self.save = rotation, storage, save
        self._is_copy = is_copy  # Of a save that may be older than some in the folder.
        self._replaces: float | None = None

    @guarded_context
    def around_writing(self) -> Iterator[None]:
        rotation, storage = self._rotation, self._storage
        try:
            with rotation.locked(storage) as records:
                records.mirror_has_earlier_run |= rotation.mirror_has_earlier_run
                records.preserve(rotation.kept_for_good)
                if records.has_taken_over:  # What it would have deleted may be the room we need.
                    rotation.rotate(records, None)
                self._replaces = records.index_time(self.save.name)
                self._announce(records)
            yield
        except BaseException:
            with contextlib.suppress(OSError), rotation.locked(storage) as records:
                if not records.committed(Note(self.save, True, self._replaces)):
                    records.announced = self._other_announcements(records)
                    records.write_notes()
            raise
        rotation.mirror_has_earlier_run = False  # The notes have it from here on.
        with rotation.locked(storage) as records:
            rotation.rotate(records, self.save, self._is_copy)

    def revise(self, save: Save, earlier: list[Save]) -> None:
        """Record what the writing has shown, in time for whoever takes over after a kill."""
        self.save = save
        with self._rotation.locked(self._storage) as records:
            records.amend(earlier)
            self._announce(records)

    def _announce(self, records: Records) -> None:
        note = Note(self.save, True, self._replaces)
        records.announced = [*self._other_announcements(records), note]
        records.write_notes()

    def _other_announcements(self, records: Records) -> list[Note]:
        return [note for note in records.announced if note.save.identity != self.save.identity]
