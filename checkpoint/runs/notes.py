"""Our notes beside TensorFlow's state file. docs/formats.md specifies them."""

from __future__ import annotations

import functools
import json
import math
from typing import NamedTuple

from checkpoint.errors import CorruptCheckpointError

NOTES_FILE = "checkpoint.notes.json"
_VERSION = 1


class Note(NamedTuple):
    """It belongs to the save that the state file lists with the same name and time."""

    name: str
    time: float
    metric: float | None = None
    unfinished: bool = False
    replaces: float | None = None  # While unfinished: when the index of that name was written.


class Notes(NamedTuple):
    saves: list[Note]
    best_mode: str = "min"
    keep_best: int = 0


class NewerNotes(CorruptCheckpointError):
    """Notes of a later version, which a manager must not replace."""


def parse_notes(data: bytes, path: str) -> Notes:
    try:
        document = json.loads(data)
        if (version := document["version"]) == _VERSION:
            best_mode = {"min": "min", "max": "max"}[document["best_mode"]]
            saves = list(map(_parse_note, document["saves"]))
            return Notes(saves, best_mode, max(int(document["keep_best"]), 0))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} is damaged ({error!r:.80})") from None
    raise NewerNotes(
        f"{path}: expected version {_VERSION}, found {version!r:.20}; a newer release may read it"
    )


def _parse_note(note: dict[str, str]) -> Note:
    metric = None if note["metric"] is None else float(note["metric"])
    replaces = None if note["replaces"] is None else float(note["replaces"])
    return Note(str(note["name"]), float(note["time"]), metric, bool(note["unfinished"]), replaces)


def encode_notes(notes: Notes) -> bytes:
    head = {"version": _VERSION, "best_mode": notes.best_mode, "keep_best": notes.keep_best}
    saves = ",\n ".join(map(_note_text, notes.saves))
    return f'{json.dumps(head)[:-1]}, "saves": [\n {saves}\n]}}\n'.encode()


# A manager that keeps everything writes the same notes again with each save.
@functools.lru_cache(maxsize=1 << 16)
def _note_text(note: Note) -> str:
    finite = note.metric is None or math.isfinite(note.metric)
    return json.dumps(note._asdict() | {"metric": note.metric if finite else str(note.metric)})
