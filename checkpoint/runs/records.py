"""`Records`: what a folder says of its saves, in TensorFlow's state file and in our notes.

TensorFlow ignores a state file that has a field it does not know, so metrics go into the notes.
A save is also noted there before it is written. If its writer dies after the commit but before it
reaches the state file, the save is still found.
"""

from __future__ import annotations

import heapq
import re
import time
from collections.abc import Mapping

from checkpoint.errors import CorruptCheckpointError, storage_errors
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.index import INDEX_SUFFIX, STATE_FILE
from checkpoint.runs import state_paths
from checkpoint.runs.notes import MAX_NOTES_SIZE, NOTES_FILE, Note, Notes, encode_notes, parse_notes
from checkpoint.runs.retention import Rules, is_milestone
from checkpoint.runs.saves import IRREPLACEABLE, Kept, Save
from checkpoint.runs.state_file import MAX_STATE_SIZE, parse_state, read_if_there, write_state
from checkpoint.storage import Storage, pathnames

_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_MAX_UNFINISHED = 64  # Notes of saves that may still be under way; older ones were killed.
_FINAL = (*IRREPLACEABLE, Kept.DAMAGED)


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
        self.set_aside: list[Save] = []  # Those that are noted but out of the rotation, by time.
        self.listed: list[str] = []  # All that the state file names, oldest first.
        self.last_preserved = first_preserved
        self.rules = Rules()
        self.mirror_has_earlier_run = False
        self.announced: list[Note] = []  # Saves that were begun, and are not listed yet.
        self._names: frozenset[str] | None = None
        self.has_taken_over = False  # Some save was committed, but its rotation never ran.
        # A damaged file counts as an empty one. Readers and writers have different things to say.
        self.notes_damage: CorruptCheckpointError | None = None
        self.state_damage: CorruptCheckpointError | None = None
        with storage_errors(f"read {folder}"):
            notes = self._content(NOTES_FILE, MAX_NOTES_SIZE) if state_name == STATE_FILE else None
            self._files = notes, self._content(state_name, MAX_STATE_SIZE)
            is_whole = not (self.notes_damage or self.state_damage)
            if is_whole and earlier and earlier._can_stand_for(self._files):  # noqa: SLF001
                vars(self).update(vars(earlier), storage=storage)  # No list is changed in place.
            else:
                self._read_state(state_name, self._read_notes())
            self._take_over_committed()

    def _content(self, name: str, limit: int) -> bytes | None:
        try:
            return read_if_there(self.storage, self.path(name), limit)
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

    @property
    def has_notes(self) -> bool:
        return self._files[0] is not None

    def newest_first(self) -> list[Save]:
        """Return all the recorded saves. Some may have been deleted by hand."""
        noted = {save.name: save for save in (*self.set_aside, *self.saves)}
        listed = [noted.pop(n, Save(n)) for n in dict.fromkeys(reversed(self.listed))]
        # The state file's order holds even if a clock was set back, and it names the latest.
        older = heapq.merge(listed[1:], reversed(noted.values()), key=_time_of, reverse=True)
        return [*listed[:1], *older]

    def current(self, save: Save) -> Save | None:
        """Return what is recorded of `save` now, unless it has gone or been replaced."""
        return next((s for s in self.newest_first() if s.identity == save.identity), None)

    def named(self, name: str) -> Save | None:
        """Return the save that a new one of this name would replace."""
        if not self.exists(name):
            return None
        save = next((each for each in self.newest_first() if each.name == name), Save(name))
        return save._replace(path=self.path(name))

    def committed(self, note: Note) -> bool:
        """Tell whether the save that an unfinished note announced has replaced what was there."""
        name = note.save.name
        return self._own_name(name) == name and self.index_time(name) not in (None, note.replaces)

    def _read_notes(self) -> list[Save]:
        notes: list[Note] = []
        try:
            if (data := self._files[0]) is not None:
                parsed = parse_notes(data, self.path(NOTES_FILE))
                notes, self.rules, self.mirror_has_earlier_run = parsed
        except CorruptCheckpointError as error:
            self.notes_damage = _bare(error)
        self.announced = [note for note in notes if note.unfinished]
        return [note.save for note in notes if not note.unfinished]

    def _read_state(self, state_name: str, noted: list[Save]) -> None:
        data = self._files[1]
        try:
            state = None if data is None else parse_state(data, self.path(state_name))
        except CorruptCheckpointError as error:
            state, self.state_damage = None, _bare(error)
        times: dict[str, float] = {}
        if state is not None:
            self.last_preserved = min(state.last_preserved_timestamp, time.time())
            names = list(map(self._own_name, state.all_model_checkpoint_paths))
            latest = self._own_name(state.model_checkpoint_path) or state.model_checkpoint_path
            pairs = zip(names, state.all_model_checkpoint_paths, strict=True)
            self.listed = [name or path for name, path in pairs if (name or path) != latest]
            self.listed.append(latest)
            for name, when in zip(names, state.all_model_checkpoint_timestamps, strict=False):
                if name and not self.notes_damage:
                    times.pop(name, None)
                    times[name] = when
        self._sort_out(times, noted)

    def _sort_out(self, times: Mapping[str, float], noted: list[Save]) -> None:
        """Join the state file's times with the notes, into `saves` and `set_aside`."""
        by_identity = {save.identity: save for save in (*(n.save for n in self.announced), *noted)}
        now, listed = time.time(), set(self.listed)
        for name, when in times.items():
            if save := by_identity.get((name, when)):
                self.saves += [save] if save.kept in (None, Kept.MILESTONE) else []
            elif min(when, now) > self.last_preserved:
                self.saves.append(Save(name, when))

        def is_set_aside(save: Save) -> bool:
            if save.name not in listed:
                return self._own_name(save.name) == save.name
            # With any other time in the state file, another program has saved this name again.
            is_same = times.get(save.name, 0.0) in (0.0, save.time)
            return is_same and save.kept is not None and save.name not in rotating

        rotating = {save.name for save in self.saves}
        self.set_aside = sorted(filter(is_set_aside, noted), key=_time_of)

    def _take_over_committed(self) -> None:
        """List the saves whose writers did not get that far."""
        for note in self.announced:
            name, when = note.save.identity
            is_listed = any(
                save.name == name and save.time >= when for save in (*self.saves, *self.set_aside)
            )
            if not is_listed and self.committed(note):
                self.add(note.save, by_time=True)
                self.has_taken_over = True

    def add(self, new: Save, by_time: bool) -> None:
        """Put a save into the rotation: last, or with `by_time` before any that began later."""
        others = [save for save in self.saves if save.name != new.name]
        later = [save for save in others if by_time and save.time > new.time]
        earlier = [save for save in others if not (by_time and save.time > new.time)]
        self.saves = [*earlier, new, *later]
        self.set_aside = [save for save in self.set_aside if save.name != new.name]
        moved = dict.fromkeys([new.name, *(save.name for save in later)])
        self.listed = [name for name in self.listed if name not in moved] + list(moved)

    def amend(self, changed: list[Save]) -> None:
        """Take what is new about saves that are recorded already."""
        new = {save.identity: save for save in changed}
        self.saves = [new.get(save.identity, save) for save in self.saves]
        self.set_aside = [new.get(save.identity, save) for save in self.set_aside]

    def mark_milestones(self, every: int | None) -> None:
        due = (save for save in self.saves if not save.kept and is_milestone(save.name, every))
        self.amend([save._replace(kept=Kept.MILESTONE) for save in due])

    def take_out(self, leaving: list[Save]) -> None:
        """Move saves out of the rotation."""
        names = {save.name for save in leaving}
        others = [save for save in self.set_aside if save.name not in names]
        self.set_aside = sorted([*others, *leaving], key=_time_of)
        self.saves = [save for save in self.saves if save.name not in names]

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

    def write_state(self) -> None:
        names, times = [save.name for save in self.saves], list(map(_time_of, self.saves))
        self._write_state(names, times)
        self.has_taken_over = False

    def _write_state(self, names: list[str], times: list[float]) -> None:
        data = write_state(self.storage, self.folder, names, times, self.last_preserved)
        self.listed, self._files = names, (self._files[0], data)

    def preserve(self, reasons: Mapping[str, Kept]) -> None:
        """Take saves out of every manager's rotation. They stay listed until the next one is.

        That is what a time before `last_preserved` means, to TensorFlow as well.
        """
        rotating = self.saves
        saves = (s for s in (*self.set_aside, *rotating) if s.name in reasons)
        wanted = (
            save._replace(kept=reasons[save.name]) for save in saves if save.kept not in _FINAL
        )
        # Rotation must still clear away one that was half deleted.
        if leaving := [s for s in wanted if state_paths.exists(self.storage, self.path(s.name))]:
            self.take_out(leaving)
            self.write_notes()
            if len(self.saves) < len(rotating):
                gone = {save.name for save in leaving}
                times = [0.0 if save.name in gone else save.time for save in rotating]
                self._write_state([save.name for save in rotating], times)

    def settle_announced(self, finished: Save | None) -> None:
        """Drop the announcements that are of no more use, once `saves` is in the state file."""
        under_way = [
            note
            for note in self.announced
            if not (finished and note.save.name == finished.name) and not self.committed(note)
        ]
        self.announced = under_way[-_MAX_UNFINISHED:]

    def write_notes(self) -> None:
        if self.has_taken_over and self.saves:  # Noted but unlisted, it would count as set aside.
            self.write_state()
        path = self.path(NOTES_FILE)
        notes = [*map(Note, self.set_aside), *map(Note, self.saves), *self.announced]
        data = (
            encode_notes(Notes(notes, self.rules, self.mirror_has_earlier_run)) if notes else None
        )
        if data == self._files[0] and not self.notes_damage:
            return
        if self.notes_damage and self.listed:
            # Any of them may have been the best. Without times, no manager deletes them.
            self._write_state(self.listed, [])
        if data:
            with committing_file(self.storage, path) as file:
                file.write(0, data)
        else:
            self.storage.remove(path)
        self._files = data, self._files[1]


def _time_of(save: Save) -> float:
    return save.time


def _bare(error: CorruptCheckpointError) -> CorruptCheckpointError:
    """An error's traceback would lead back to the records that hold it, and make a cycle."""
    return type(error)(*error.args)
