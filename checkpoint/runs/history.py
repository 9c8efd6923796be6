"""A folder's saves with all that is recorded of them. Nothing here opens a checkpoint."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
from typing import Any, NamedTuple

from checkpoint.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
    storage_errors,
    warn,
)
from checkpoint.formats.bundle.index import DATA_SUFFIX, INDEX_SUFFIX
from checkpoint.options import CheckpointOptions
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.notes import NOTES_FILE
from checkpoint.runs.records import Records
from checkpoint.runs.rotation import spared
from checkpoint.runs.saves import Save
from checkpoint.storage import Storage, pathnames, storage_for
from checkpoint.values.decoder import decode_inline
from checkpoint.values.encoder import Classifier, inline
from checkpoint.values.loaded_types import LoadedTypes

MAX_NOTES_OF_A_SAVE = 1 << 16  # Every save writes the notes of all the others again.
NOT_MANAGED = "not managed"


class SaveRecord(NamedTuple):
    """One save of a run. docs/runs.md describes the fields."""

    path: str
    time: float | None
    size: int
    metric: float | None
    notes: Any
    finite: bool | None
    turned: tuple[str, ...]
    nonfinite: int | None
    kept: tuple[str, ...]


def encoded_notes(notes: Any, classifier: Classifier) -> str | None:
    if notes is None:
        return None
    text = json.dumps(inline(notes, classifier, {}, "notes"))
    if len(text) > MAX_NOTES_OF_A_SAVE:
        raise UsageError(
            f"notes: expected at most {MAX_NOTES_OF_A_SAVE:,} bytes, found {len(text):,}; give "
            "larger data to the Checkpoint itself"
        )
    return text


def history_in(folder: str, options: CheckpointOptions) -> list[tuple[Save, SaveRecord]]:
    """Like `history_of`, for a folder that must be a run's."""
    storage = storage_for(folder, options)
    with storage_errors(f"read {folder}"):
        records = Records(storage, folder)
        if not (history := history_of(records, folder)):
            storage.confirm_absence(folder)
            found = "no save in it" if storage.is_folder(folder) else "no such folder"
            raise CheckpointNotFoundError(f"{folder}: expected the folder of a run, found {found}")
    if damage := records.notes_damage or records.state_damage:
        warn(f"{damage}; what it says of the saves is missing here")
    return history


def history_of(records: Records, directory: str) -> list[tuple[Save, SaveRecord]]:
    """Return the saves of any kind of run folder, oldest first. Paths begin with `directory`."""
    storage, listing = records.storage, Listing(records.storage, records.folder)
    saves = list(committed(listing.prefixes(records))) or list(committed(listing.folders()))
    staying, preserved = spared(records, listing, records.rules)
    for_good = {save.name: save.kept for save in preserved}
    rotating, sizes = {save.name for save in records.saves}, _Sizes(storage)

    def why_kept(save: Save) -> tuple[str, ...]:
        kept = save.kept or for_good.get(save.name)
        reasons = (*staying.get(save.name, ()), *([kept.value] if kept else []))
        return reasons if reasons or save.name in rotating else (NOT_MANAGED,)

    def record(save: Save) -> SaveRecord:
        is_checked = save.nonfinite is not None or bool(save.turned)
        return SaveRecord(
            pathnames.join(directory, save.name),
            save.time or _modified(storage, save.path),
            sizes.of(save, records.path(save.name)),
            save.metric,
            _decoded_notes(save, records),
            not save.turned if is_checked else None,
            save.turned,
            save.nonfinite,
            why_kept(save),
        )

    return [(save, record(save)) for save in reversed(saves)]


def _decoded_notes(save: Save, records: Records) -> Any:
    try:
        return save.notes and decode_inline(json.loads(save.notes), LoadedTypes("numpy", False, ()))
    except ValueError as error:
        raise CorruptCheckpointError(f"{records.path(NOTES_FILE)}: {save.name}: {error}") from None


def _modified(storage: Storage, path: str) -> float | None:
    for file in path + INDEX_SUFFIX, path:
        with contextlib.suppress(FileNotFoundError):
            return storage.modified(file)
    return None


class _Sizes:
    """The bytes of saves' files, from one listing of each folder."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._by_prefix = functools.cache(self._list)

    def _list(self, folder: str) -> collections.Counter[str]:
        sizes = collections.Counter[str]()
        for name, size in self._storage.sizes_in(folder).items():
            sizes[DATA_SUFFIX.sub("", name.removesuffix(INDEX_SUFFIX))] += size
        return sizes

    def of(self, save: Save, named: str) -> int:
        folder, name = pathnames.split(named)
        if name in self._by_prefix(folder):
            return self._by_prefix(folder)[name]
        if self._storage.is_folder(named):
            return self._of_folder(named)
        folder, name = pathnames.split(save.path)  # The state file names a place elsewhere.
        return self._by_prefix(folder)[name]

    def _of_folder(self, folder: str, levels: int = 4) -> int:
        files = self._storage.sizes_in(folder)
        inner = set(self._storage.names_in(folder)) - files.keys() if levels else ()
        below = (self._of_folder(pathnames.join(folder, name), levels - 1) for name in inner)
        return sum(files.values()) + sum(below)
