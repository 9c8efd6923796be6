"""What a run folder records of its saves: TensorFlow's state file, and our notes beside it.

TensorFlow ignores a state file that has a field it does not know, so metrics go into the notes.
A save is also noted there before it is written: if its writer dies before it reaches the state
file, the next manager finds it. A note belongs to the listed save of the same name and time.
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
import time
from typing import NamedTuple

from checkpoint.errors import CorruptCheckpointError, storage_errors, warn
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.index import INDEX_SUFFIX, STATE_FILE
from checkpoint.runs import listing
from checkpoint.runs.state_file import (
    parse_state,
    read_if_there,
    write_state,
)
from checkpoint.storage import Storage, pathnames

NOTES_FILE = "checkpoint.notes.json"
_VERSION = 1
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_MAX_UNFINISHED = 64  # Notes of saves that may still be under way; older ones were killed.


class Save(NamedTuple):
    name: str  # Relative to the folder.
    time: float
    metric: float | None = None
    unfinished: bool = False
    replaces: float | None = None  # While unfinished: when the index of that name was written.


class Ledger:
    """The records as they are now. A caller that goes on to write holds the folder's lock."""

    def __init__(
        self, storage: Storage, folder: str, first_preserved: float, earlier: Ledger | None = None
    ) -> None:
        """If the files are still as `earlier` read or left them, they are not parsed again."""
        self.storage = storage
        self.folder = folder
        self.saves: list[Save] = []  # Those that a manager may delete, oldest first.
        self.listed: list[str] = []  # All that the state file names, oldest first.
        self.last_preserved = first_preserved
        self.best_mode = "min"
        self.keep_best = 0
        self.notes: list[Save] = []
        self.has_taken_over = False  # Some save was committed, but its rotation never ran.
        self._notes_are_whole = self._state_is_whole = True
        with storage_errors(f"read {folder}"):
            self._files = self._content(NOTES_FILE), self._content(STATE_FILE)
            if earlier and earlier._can_stand_for(self._files):  # noqa: SLF001
                vars(self).update(vars(earlier), storage=storage)  # No list is changed in place.
            else:
                self._read_notes()
                self._read_state()
            self._take_over_committed()

    def _content(self, name: str) -> bytes | None:
        try:
            return read_if_there(self.storage, self.path(name))
        except CorruptCheckpointError:  # It is too large. This has it treated as damaged.
            return b"\xff"

    def _can_stand_for(self, files: tuple[bytes | None, bytes | None]) -> bool:
        is_whole = self._notes_are_whole and self._state_is_whole
        return is_whole and not self.has_taken_over and self._files == files

    def path(self, name: str) -> str:
        return pathnames.join(self.folder, name)

    def exists(self, name: str) -> bool:
        return self.storage.is_file(self.path(name) + INDEX_SUFFIX)

    def index_time(self, name: str) -> float | None:
        return self.storage.modified(self.path(name) + INDEX_SUFFIX) if self.exists(name) else None

    def committed(self, note: Save) -> bool:
        """Tell whether the save that an unfinished note announced has replaced what was there."""
        is_ours = self._own_name(note.name) == note.name
        return is_ours and self.index_time(note.name) not in (None, note.replaces)

    def _read_notes(self) -> None:
        path, data = self.path(NOTES_FILE), self._files[0]
        if data is None:
            return
        try:
            document = json.loads(data)
            version = document["version"]
            if version == _VERSION:
                self.notes = list(map(_parse_note, document["saves"]))
                self.best_mode = {"min": "min", "max": "max"}[document["best_mode"]]
                self.keep_best = max(int(document["keep_best"]), 0)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            warn(
                f"{path} is damaged ({error!r:.80}), so every checkpoint now in the folder is kept"
            )
            self._notes_are_whole = False
            return
        if version != _VERSION:
            raise CorruptCheckpointError(
                f"{path}: expected version {_VERSION}, found {version!r:.20}; "
                "a newer release may read it"
            )

    def _read_state(self) -> None:
        data = self._files[1]
        try:
            state = None if data is None else parse_state(data, self.path(STATE_FILE))
        except CorruptCheckpointError as error:
            warn(f"{error}; the checkpoints now in the folder are kept, and a save will replace it")
            state, self._state_is_whole = None, False
        noted = {(note.name, note.time): note for note in self.notes}
        saves: dict[str, Save] = {}
        if state is not None:
            now = time.time()
            self.last_preserved = min(state.last_preserved_timestamp, now)
            names = list(map(self._own_name, state.all_model_checkpoint_paths))
            latest = self._own_name(state.model_checkpoint_path)
            self.listed = [name for name in names if name and name != latest]
            self.listed += [latest or state.model_checkpoint_path]
            for name, when in zip(names, state.all_model_checkpoint_timestamps, strict=False):
                note = noted.get((name or "", when))
                if (
                    name
                    and self._notes_are_whole
                    and (note or min(when, now) > self.last_preserved)
                ):
                    saves.pop(name, None)
                    saves[name] = Save(name, when, note.metric if note else None)
        self.saves = list(saves.values())

    def _take_over_committed(self) -> None:
        for note in [note for note in self.notes if note.unfinished]:
            is_listed = any(s.name == note.name and s.time >= note.time for s in self.saves)
            if not is_listed and self.committed(note):
                self._take_over(note)
                self.has_taken_over = True

    def _take_over(self, note: Save) -> None:
        """List a save whose writer did not get that far, before any that began later."""
        others = [save for save in self.saves if save.name != note.name]
        later = [save for save in others if save.time > note.time]
        earlier = [save for save in others if save.time <= note.time]
        self.saves = [*earlier, Save(note.name, note.time, note.metric), *later]
        moved = dict.fromkeys([note.name, *(save.name for save in later)])
        self.listed = [name for name in self.listed if name not in moved] + list(moved)

    def _own_name(self, listed: str) -> str | None:
        """Return the name inside our folder that an entry means. No other is ever deleted."""
        if _PLAIN_NAME.fullmatch(listed):
            return listed
        base = self.path("")
        meanings = [
            p.removeprefix(base)
            for p in listing.meanings(self.folder, listed)
            if p.startswith(base)
        ]
        names = [name for name in meanings if is_inside(self.storage, self.folder, name)]
        if len(names) > 1:
            names = [name for name in names if self.exists(name)] or names
        elif names and names[0] != listed and not self.exists(names[0]):
            return None
        return names[0] if names else None

    def write_state(self, saves: list[Save]) -> None:
        names, times = [save.name for save in saves], [save.time for save in saves]
        data = write_state(self.storage, self.folder, names, times, self.last_preserved)
        self.saves, self.listed, self._files = saves, names, (self._files[0], data)
        self.has_taken_over = False

    def preserve(self, name: str) -> None:
        """Take a save out of every manager's rotation. It stays listed until the next one is.

        That is what a time before `last_preserved` means, to TensorFlow as well.
        """
        if any(save.name == name for save in self.saves):
            self.write_state([Save(name, 0.0) if s.name == name else s for s in self.saves])
            self.saves = [save for save in self.saves if save.name != name]
        self.write_notes([note for note in self.notes if note.name != name])

    def settled_notes(self, finished: str | None) -> list[Save]:
        """Return the notes that are still of use once `saves` is in the state file."""
        under_way = [
            note
            for note in self.notes
            if note.unfinished and note.name != finished and not self.committed(note)
        ]
        # Without a note, a save from before the last preserved one counts as preserved itself.
        listed = [s for s in self.saves if s.metric is not None or s.time <= self.last_preserved]
        return listed + under_way[-_MAX_UNFINISHED:]

    def write_notes(self, notes: list[Save]) -> None:
        path = self.path(NOTES_FILE)
        if notes == self.notes and (notes or self._files[0] is None):
            return
        if not self._notes_are_whole and self.listed:
            # Any of them may have been the best. Without times, no manager deletes them.
            write_state(self.storage, self.folder, self.listed, (), self.last_preserved)
        data = None
        if notes:
            head = {"version": _VERSION, "best_mode": self.best_mode, "keep_best": self.keep_best}
            saves = ",\n ".join(map(_note_text, notes))
            data = f'{json.dumps(head)[:-1]}, "saves": [\n {saves}\n]}}\n'.encode()
            with committing_file(self.storage, path) as file:
                file.write(0, data)
        else:
            self.storage.remove(path)
        self.notes, self._files = notes, (data, self._files[1])


def is_inside(storage: Storage, folder: str, name: str) -> bool:
    steps = name.split("/")
    if os.path.isabs(name) or ".." in steps or not steps[-1]:
        return False
    if len(steps) == 1:
        return True
    home, real = storage.real_path(folder), storage.real_path(pathnames.join(folder, *steps[:-1]))
    return pathnames.join(real, "").startswith(
        pathnames.join(home, "")
    )  # A subfolder may be a link to elsewhere.


@functools.lru_cache(maxsize=1 << 16)
def _note_text(save: Save) -> str:
    finite = save.metric is None or math.isfinite(save.metric)
    return json.dumps(save._asdict() | {"metric": save.metric if finite else str(save.metric)})


def _parse_note(note: dict[str, str]) -> Save:
    metric = None if note["metric"] is None else float(note["metric"])
    replaces = None if note["replaces"] is None else float(note["replaces"])
    return Save(str(note["name"]), float(note["time"]), metric, bool(note["unfinished"]), replaces)


def ranked(saves: list[Save], best_mode: str) -> list[Save]:
    """Return the saves that have a metric, best first. NaN is worst; of equals, the older wins."""
    sign = -1 if best_mode == "max" else 1

    def rank(save: Save) -> tuple[bool, float]:
        metric = save.metric or 0.0
        return (True, 0.0) if math.isnan(metric) else (False, sign * metric)

    return sorted((save for save in saves if save.metric is not None), key=rank)
