"""`Mirror`: a second run folder that gets a copy of each save, and rotates by the same rules.

The first folder's notes say which saves have been copied. So any later attempt, in this process or
another, makes up for one that failed or was killed.
"""

from __future__ import annotations

import contextlib
import functools
import logging

from checkpoint.errors import CheckpointError, UsageError, storage_errors
from checkpoint.formats.bundle.copying import copy_bundle
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.options import CheckpointOptions
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.records import Records
from checkpoint.runs.resume import DAMAGE
from checkpoint.runs.rotation import Recording, Rotation
from checkpoint.runs.saves import IRREPLACEABLE, Kept, Save
from checkpoint.storage import Storage, absolute, pathnames, storage_for
from checkpoint.tensor.tensors import Read


class Mirror:
    def __init__(self, directory: str, source: Rotation, options: CheckpointOptions) -> None:
        self.directory, self._source, self._options = directory, source, options
        self.rotation = Rotation(absolute(directory), {}, source.keep_every)
        self._source_storage = storage_for(source.folder, options)
        self._first_seen: list[Save] | None = None
        self._last_damage: tuple[Save, CheckpointError] | None = None

    @functools.cached_property
    def storage(self) -> Storage:
        return storage_for(self.rotation.folder, self._options)

    def has(self, save: Save) -> bool:
        """Tell whether a listed save is one of the copies."""
        return save.path == pathnames.join(self.rotation.folder, save.name)

    def saves(self, series: str) -> list[Save]:
        """Return the copies, newest first."""
        with storage_errors(f"read {self.directory}"):
            if not (saves := list(self.rotation.saves(self.storage, series))):
                self.storage.confirm_absence(self.rotation.folder)
            self._source.usual_rules = self.rotation.records(self.storage).rules
        if self._first_seen is None:
            self._first_seen = list(committed(saves))
        return saves

    def first_seen(self, series: str) -> list[Save]:
        """Return the copies as they were at first, so that only one save ever waits for them."""
        if self._first_seen is None:
            with contextlib.suppress(CheckpointError):  # The copy will report it.
                self.saves(series)
        self._first_seen = self._first_seen or []
        return self._first_seen

    def catch_up(self) -> None:
        """Copy the saves that have no copy yet, oldest first, and rotate in both folders."""
        refusals: list[UsageError] = []
        if self._waiting():
            self._compare()
        for save in self._waiting():
            try:
                self._copy(save)
            except UsageError as error:  # It says nothing of the later saves.
                refusals.append(error)
        if refusals:
            raise refusals[0]
        if self._last_damage:  # No attempt can make up for it, but a newer save does.
            damaged, damage = self._last_damage
            if all(save.time <= damaged.time for save in self._originals().newest_first()):
                raise type(damage)(*damage.args)

    def _originals(self) -> Records:
        return self._source.records(self._source_storage)

    def _whole_originals(self) -> list[Save]:
        """Return the first folder's saves, oldest first, but for those known to be damaged."""
        records = self._originals()
        listing, damaged = Listing(records.storage, records.folder), self._source.damaged
        with storage_errors(f"read {records.folder}"):
            there = [s for s in reversed(records.newest_first()) if listing.has_prefix(s.name)]
        return [s for s in there if s.time and s.kept is not Kept.DAMAGED and s.name not in damaged]

    def _waiting(self) -> list[Save]:
        return [save for save in self._whole_originals() if not save.is_mirrored]

    def _compare(self) -> None:
        """Tell the mirror what has been learnt of its saves, and notice if it has lost them."""
        records = self._originals()
        ours = {save.identity: save for save in self._whole_originals()}
        self.rotation.given = records.rules._replace(has_mirror=False)._asdict()
        with self.rotation.locked(self.storage) as mirrored:
            copies, reasons = mirrored.newest_first(), {}
            pairs = [(copy, ours[copy.identity]) for copy in copies if copy.identity in ours]
            if records.mirror_has_earlier_run:
                reasons = {c.name: Kept.EARLIER_RUN for c in copies if c.identity not in ours}
            reasons |= {s.name: s.kept for _, s in pairs if s.kept and s.kept in IRREPLACEABLE}
            mirrored.amend([copy._replace(turned=save.turned) for copy, save in pairs])
            mirrored.preserve({**self.rotation.kept_for_good, **reasons})
            mirrored.write_notes()
            listing = Listing(self.storage, mirrored.folder)
            newest = max((c.time for c in copies if listing.has_prefix(c.name)), default=0.0)
        is_emptied = any(save.is_mirrored and save.time > newest for save in ours.values())
        if is_emptied or records.mirror_has_earlier_run:
            with self._source.locked(self._source_storage) as records:
                if is_emptied:
                    records.amend([s._replace(is_mirrored=False) for s in records.newest_first()])
                records.mirror_has_earlier_run = False
                records.write_notes()

    def _copy(self, save: Save) -> None:
        with storage_errors(f"read {self.directory}"):
            there = self.rotation.records(self.storage).named(save.name)
        if there and there.time != save.time and there.kept in IRREPLACEABLE:
            raise UsageError(
                f"{there.path} is kept for good ({there.kept}), so the new save of that name has "
                "no copy. Move the old one away, or give another mirror"
            )
        is_copied = there and there.time == save.time and there.kept is not Kept.DAMAGED
        # A newer save of that name comes from a machine on which the run went on.
        if is_copied or (there and there.time > save.time):
            with self.rotation.locked(self.storage) as mirrored:  # Its writer may have died.
                self.rotation.rotate(mirrored, None)
        else:
            with contextlib.ExitStack() as held:
                if (bundle := self._open_verified(save, held)) is None:
                    return
                self.rotation.damaged -= {save.name}
                with Recording(self.rotation, self.storage, save, is_copy=True).around_writing():
                    prefix = pathnames.join(self.rotation.folder, save.name)
                    copy_bundle(bundle, self.storage, prefix)
        with self._source.locked(self._source_storage) as records:
            if current := records.current(save):
                records.amend([current._replace(is_mirrored=True)])
            self._source.rotate(records, None)

    def _open_verified(self, save: Save, held: contextlib.ExitStack) -> Bundle | None:
        """Return None if it has been replaced, or is so damaged that a copy would do harm."""
        path = pathnames.join(self._source.folder, save.name)
        try:
            bundle = held.enter_context(Bundle(self._source_storage, path))
            bundle.fill([Read(key, None) for key in bundle.tensors], bundle.workers())
        except DAMAGE as error:
            with self._source.locked(self._source_storage) as records:
                if current := records.current(save):
                    records.take_out([current._replace(kept=Kept.DAMAGED)])
                    records.write_notes()
                    self._last_damage = save, type(error)(*error.args)
                    logging.getLogger("checkpoint").error("A save has no copy: %s", str(error))
            return None
        return bundle if self._originals().current(save) else None
