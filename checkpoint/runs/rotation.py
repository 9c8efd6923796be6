"""`Rotation`: recording a manager's saves in its folder, and deleting those no longer wanted."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from checkpoint.errors import storage_errors
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.runs.records import Ledger, Save, ranked
from checkpoint.storage import Storage
from checkpoint.support.cleanup import guarded_context

# Beyond this many saves, a manager that keeps all no longer looks for those deleted by hand.
_WORTH_PRUNING = 20


class Policy(NamedTuple):
    max_to_keep: int | None
    preserve_every: float  # Seconds, or 0.
    keep_best: int | None  # None for this and the next: as the folder remembers.
    best_mode: str | None


class Rotation:
    def __init__(self, folder: str, policy: Policy) -> None:
        self._folder = folder
        self._policy = policy
        self._first_preserved = time.time() - 1
        self._last_ledger: Ledger | None = None
        self.damaged: frozenset[str] = frozenset()
        self.kept_for_good: frozenset[str] = frozenset()

    def ledger(self, storage: Storage) -> Ledger:
        """Return the records as they are now, to read."""
        self._last_ledger = ledger = self._fresh_ledger(storage)
        return ledger

    def _fresh_ledger(self, storage: Storage) -> Ledger:
        ledger = Ledger(storage, self._folder, self._first_preserved, self._last_ledger)
        ledger.best_mode = self._policy.best_mode or ledger.best_mode
        if self._policy.keep_best is not None:
            ledger.keep_best = int(self._policy.keep_best)
        return ledger

    @guarded_context
    def _locked(self, storage: Storage) -> Iterator[Ledger]:
        with storage_errors(f"write to {self._folder}"):
            storage.make_folder(self._folder)
            with storage.lock(self._folder):
                ledger = self._fresh_ledger(storage)
                yield ledger
                self._last_ledger = ledger  # Only now is it known to agree with the files.

    @guarded_context
    def recording(self, storage: Storage, name: str, metric: float | None) -> Iterator[None]:
        """Surround the writing of the save `name`."""
        note = None
        try:
            with self._locked(storage) as ledger:
                for kept in sorted(self.kept_for_good):
                    ledger.preserve(kept)
                if ledger.has_taken_over:  # What it would have deleted may be the room we need.
                    self.rotate(ledger, None)
                note = Save(name, time.time(), metric, True, ledger.index_time(name))
                ledger.write_notes([*ledger.notes, note])
            yield
        except BaseException:
            with contextlib.suppress(OSError), self._locked(storage) as ledger:
                if note and not ledger.committed(note):
                    ledger.write_notes([other for other in ledger.notes if other != note])
            raise
        with self._locked(storage) as ledger:
            self.rotate(ledger, Save(name, note.time, metric))

    def rotate(self, ledger: Ledger, new: Save | None) -> None:
        # A damaged save takes no place among those kept. Its files stay, for whoever can mend them.
        left_out = self.damaged | ({new.name} if new else set())
        saves = [save for save in ledger.saves if save.name not in left_out]
        if new and ledger.exists(new.name):  # Another manager may have rotated it out already.
            saves.append(new)
        if self._policy.max_to_keep or len(saves) <= _WORTH_PRUNING:
            saves = self._after_deleting(ledger, saves)
        ledger.saves = saves
        if saves:
            ledger.write_state(saves)
        ledger.write_notes(ledger.settled_notes(new.name if new else None))

    def _after_deleting(self, ledger: Ledger, saves: list[Save]) -> list[Save]:
        limit, preserve_every = self._policy.max_to_keep, self._policy.preserve_every
        listing = set(ledger.storage.names_in(self._folder))
        present = [s for s in saves if s.name + INDEX_SUFFIX in listing or ledger.exists(s.name)]
        best = ranked(present, ledger.best_mode)[: ledger.keep_best]
        kept = {save.name for save in (present[-limit:] if limit else present) + best}
        doomed, last_preserved = [], ledger.last_preserved
        for save in (save for save in saves if save.name not in kept):
            due = preserve_every and save.time - preserve_every >= last_preserved
            if due and save in present:
                last_preserved = save.time
            else:
                doomed.append(save)
        if doomed:
            # The new save is named before any goes, and those stay listed until they are gone.
            ledger.write_state(saves)
            for save in doomed:
                remove_bundle(ledger.storage, ledger.path(save.name))
        ledger.last_preserved = last_preserved
        return [save for save in present if save.name in kept]
