"""`Records`: what a folder says of its saves, in TensorFlow's state file and in our notes.

TensorFlow ignores a state file that has a field it does not know, so metrics go into the notes.
A save is also noted there before it is written. If its writer dies after the commit but before it
reaches the state file, the save is still found.
"""

from __future__ import annotations

import re
import time

from checkpoint.errors import CorruptCheckpointError, storage_errors
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.index import INDEX_SUFFIX, STATE_FILE
from checkpoint.runs import state_paths
from checkpoint.runs.notes import NOTES_FILE, Note, Notes, encode_notes, parse_notes
from checkpoint.runs.saves import Save
from checkpoint.runs.state_file import parse_state, read_if_there, write_state
from checkpoint.storage import Storage, pathnames

_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_MAX_UNFINISHED = 64  # Notes of saves that may still be under way; older ones were killed.


class Records:
    """The records as they are now. A caller that goes on to write holds the folder's lock."""

    def __init__(
        self,
        storage: Storage,
        folder: str,
        first_preserved: float = 0.0,
        earlier: Records | None = None,
        state_name: str = STATE_FILE,
    ) -> None:
        """If the files are still as `earlier` read or left them, they are not parsed again."""
        self.storage = storage
        self.folder = folder
        self.saves: list[Save] = []  # Those that a manager may delete, oldest first.
        self.listed: list[str] = []  # All that the state file names, oldest first.
        self.last_preserved = first_preserved
        self.best_mode = "min"
        self.keep_best = 0
        self.notes: list[Note] = []
        self._names: frozenset[str] | None = None
        self.has_taken_over = False  # Some save was committed, but its rotation never ran.
        # A damaged file counts as an empty one. Readers and writers have different things to say.
        self.notes_damage: CorruptCheckpointError | None = None
        self.state_damage: CorruptCheckpointError | None = None
        with storage_errors(f"read {folder}"):
            notes = self._content(NOTES_FILE) if state_name == STATE_FILE else None
            self._files = notes, self._content(state_name)
            is_whole = not (self.notes_damage or self.state_damage)
            if is_whole and earlier and earlier._can_stand_for(self._files):  # noqa: SLF001
                vars(self).update(vars(earlier), storage=storage)  # No list is changed in place.
            else:
                self._read_notes()
                self._read_state(state_name)
            self._take_over_committed()

    def _content(self, name: str) -> bytes | None:
        try:
            return read_if_there(self.storage, self.path(name))
        except CorruptCheckpointError as error:  # It is too large.
            setattr(self, "notes_damage" if name == NOTES_FILE else "state_damage", _bare(error))
            return None

    def _can_stand_for(self, files: tuple[bytes | None, bytes | None]) -> bool:
        is_whole = not (self.notes_damage or self.state_damage)
        return is_whole and not self.has_taken_over and self._files == files

    def path(self, name: str) -> str:
        return pathnames.join(self.folder, name)

    def exists(self, name: str) -> bool:
        return self.storage.is_file(self.path(name) + INDEX_SUFFIX)

    def index_time(self, name: str) -> float | None:
        return self.storage.modified(self.path(name) + INDEX_SUFFIX) if self.exists(name) else None

    def committed(self, note: Note) -> bool:
        """Tell whether the save that an unfinished note announced has replaced what was there."""
        is_ours = self._own_name(note.name) == note.name
        return is_ours and self.index_time(note.name) not in (None, note.replaces)

    def _read_notes(self) -> None:
        try:
            if (data := self._files[0]) is not None:
                self.notes, self.best_mode, self.keep_best = parse_notes(
                    data, self.path(NOTES_FILE)
                )
        except CorruptCheckpointError as error:
            self.notes_damage = _bare(error)

    def _read_state(self, state_name: str) -> None:
        data = self._files[1]
        try:
            state = None if data is None else parse_state(data, self.path(state_name))
        except CorruptCheckpointError as error:
            state, self.state_damage = None, _bare(error)
        noted = {(note.name, note.time): note for note in self.notes}
        saves: dict[str, Save] = {}
        if state is not None:
            now = time.time()
            self.last_preserved = min(state.last_preserved_timestamp, now)
            names = list(map(self._own_name, state.all_model_checkpoint_paths))
            latest = self._own_name(state.model_checkpoint_path) or state.model_checkpoint_path
            pairs = zip(names, state.all_model_checkpoint_paths, strict=True)
            self.listed = [name or path for name, path in pairs if (name or path) != latest]
            self.listed.append(latest)
            for name, when in zip(names, state.all_model_checkpoint_timestamps, strict=False):
                note = noted.get((name or "", when))
                if (
                    name
                    and not self.notes_damage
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

    def _take_over(self, note: Note) -> None:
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
            for p in state_paths.meanings(self.folder, listed)
            if p.startswith(base)
        ]
        names = [
            name for name in meanings if state_paths.is_inside(self.storage, self.folder, name)
        ]
        if len(names) > 1:
            names = [name for name in names if self._is_there(name)] or names
        elif names and names[0] != listed and not self._is_there(names[0]):
            return None
        return names[0] if names else None

    def _is_there(self, name: str) -> bool:
        """A state file from another machine may name thousands of saves, so list only once."""
        if "/" in name:
            return self.exists(name)
        if self._names is None:
            self._names = frozenset(self.storage.names_in(self.folder))
        return name + INDEX_SUFFIX in self._names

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

    def settled_notes(self, finished: str | None) -> list[Note]:
        """Return the notes that are still of use once `saves` is in the state file."""
        under_way = [
            note
            for note in self.notes
            if note.unfinished and note.name != finished and not self.committed(note)
        ]
        # Without a note, a save from before the last preserved one counts as preserved itself.
        listed = [s for s in self.saves if s.metric is not None or s.time <= self.last_preserved]
        return [Note(s.name, s.time, s.metric) for s in listed] + under_way[-_MAX_UNFINISHED:]

    def write_notes(self, notes: list[Note]) -> None:
        path = self.path(NOTES_FILE)
        if notes == self.notes and (notes or not (self._files[0] or self.notes_damage)):
            return
        if self.notes_damage and self.listed:
            # Any of them may have been the best. Without times, no manager deletes them.
            write_state(self.storage, self.folder, self.listed, (), self.last_preserved)
        data = None
        if notes:
            data = encode_notes(Notes(notes, self.best_mode, self.keep_best))
            with committing_file(self.storage, path) as file:
                file.write(0, data)
        else:
            self.storage.remove(path)
        self.notes, self._files = notes, (data, self._files[1])


def _bare(error: CorruptCheckpointError) -> CorruptCheckpointError:
    """An error's traceback would lead back to the records that hold it, and make a cycle."""
    return type(error)(*error.args)
