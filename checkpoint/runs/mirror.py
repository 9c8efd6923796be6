"""`Mirror`: a second run folder that gets a copy of each save, and rotates by the same rules.

The first folder's notes say which saves have been copied. So any later attempt, in this process or
another, makes up for one that failed or was killed.
"""

from __future__ import annotations

import contextlib
import functools

from checkpoint.errors import CheckpointError, UsageError, storage_errors
from checkpoint.formats.bundle.copying import copy_bundle
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.options import CheckpointOptions
from checkpoint.runs.listing import Listing
from checkpoint.runs.records import Records
from checkpoint.runs.resume import DAMAGE
from checkpoint.runs.rotation import Recording, Rotation
from checkpoint.runs.saves import IRREPLACEABLE, Kept, Save
from checkpoint.storage import Storage, absolute, pathnames, storage_for
from checkpoint.tensor.tensors import Read


class Mirror:
    def __init__(self, directory: str, source: Rotation, options: CheckpointOptions) -> None:
        self.directory, self._source, self._options = directory, source, options
        folder = absolute(directory)
        self.rotation = Rotation(folder, {**source.given, "has_mirror": False}, source.keep_every)
        # True until the saves that are there have been set aside, if the run did not resume.
        self.holds_another_run = False

    @functools.cached_property
    def storage(self) -> Storage:
        return storage_for(self.rotation.folder, self._options)

    def path(self, name: str) -> str:
        return pathnames.join(self.rotation.folder, name)

    def catch_up(self) -> None:
        """Copy the saves that have no copy yet, oldest first, and rotate in both folders."""
        storage = storage_for(self._source.folder, self._options)
        if not self._waiting(self._source.records(storage)):
            return
        self._compare(storage)
        problems: list[CheckpointError] = []
        for save in self._waiting(self._source.records(storage)):
            try:
                self._copy(storage, save)
            except (UsageError, _Damaged) as error:  # These say nothing of the later saves.
                problems.append(error.args[0] if isinstance(error, _Damaged) else error)
        if problems:
            raise problems[0]

    def _waiting(self, records: Records) -> list[Save]:
        listing = Listing(records.storage, records.folder)
        saves = (save for save in reversed(records.newest_first()) if not save.is_mirrored)
        whole = (
            s for s in saves if s.kept is not Kept.DAMAGED and s.name not in self._source.damaged
        )
        with storage_errors(f"read {records.folder}"):
            return [save for save in whole if save.time and listing.has_prefix(save.name)]

    def _compare(self, storage: Storage) -> None:
        """Tell the mirror what has been learnt of its saves, and notice if it has lost them."""
        records = self._source.records(storage)
        ours = {save.identity: save for save in records.newest_first()}
        self.rotation.given = records.rules._replace(has_mirror=False)._asdict()
        with self.rotation.locked(self.storage) as mirrored:
            copies = mirrored.newest_first()
            pairs = [(copy, ours[copy.identity]) for copy in copies if copy.identity in ours]
            mirrored.amend([copy._replace(turned=save.turned) for copy, save in pairs])
            reasons = {s.name: s.kept for _, s in pairs if s.kept and s.kept in IRREPLACEABLE}
            if self.holds_another_run:
                others = (copy for copy in copies if copy.identity not in ours)
                reasons |= {copy.name: Kept.EARLIER_RUN for copy in others}
            mirrored.preserve({**self.rotation.kept_for_good, **reasons})
            mirrored.write_notes()
            listing = Listing(self.storage, mirrored.folder)
            newest = max((c.time for c in copies if listing.has_prefix(c.name)), default=0.0)
        self.holds_another_run = False
        if any(save.is_mirrored and save.time > newest for save in ours.values()):
            with self._source.locked(storage) as records:  # It is new, or has been emptied.
                records.amend([s._replace(is_mirrored=False) for s in records.newest_first()])
                records.write_notes()

    def _copy(self, storage: Storage, save: Save) -> None:
        records = self.rotation.records(self.storage)
        there = next((each for each in records.newest_first() if each.name == save.name), None)
        with storage_errors(f"read {records.folder}"):
            there = there if records.exists(save.name) else None
        if there and there.time != save.time and there.kept in IRREPLACEABLE:
            raise UsageError(
                f"{records.path(save.name)} is kept for good ({there.kept}), so the new save of "
                "that name has no copy. Move the old one away, or give another mirror"
            )
        is_copied = there and there.time == save.time and there.kept is not Kept.DAMAGED
        # A newer save of that name comes from a machine on which the run went on.
        if not (is_copied or (there and there.time > save.time)):
            with contextlib.ExitStack() as held:
                if (bundle := self._open_verified(storage, save, held)) is None:
                    return
                self.rotation.damaged -= {save.name}
                recording = Recording(self.rotation, self.storage, save, is_copy=True)
                with recording.around_writing():
                    copy_bundle(bundle, self.storage, records.path(save.name))
        with self._source.locked(storage) as records:
            same = (each for each in records.newest_first() if each.identity == save.identity)
            records.amend([each._replace(is_mirrored=True) for each in same])
            self._source.rotate(records, None)

    def _open_verified(
        self, storage: Storage, save: Save, held: contextlib.ExitStack
    ) -> Bundle | None:
        """A damaged copy would push a whole one out. Returns None if the save has been replaced."""

        def is_current() -> bool:
            saves = self._source.records(storage).newest_first()
            return any(each.identity == save.identity for each in saves)

        try:
            bundle = held.enter_context(
                Bundle(storage, self._source.records(storage).path(save.name))
            )
            bundle.fill([Read(key, None) for key in bundle.tensors], bundle.workers())
        except DAMAGE as error:
            with self._source.locked(storage) as records:
                same = [each for each in records.newest_first() if each.identity == save.identity]
                if not same:
                    return None
                records.take_out([each._replace(kept=Kept.DAMAGED) for each in same])
                records.write_notes()
            raise _Damaged(error) from None
        return bundle if is_current() else None


class _Damaged(Exception):
    """The save in the first folder is, as opposed to anything in the mirror."""
