"""Our notes beside TensorFlow's state file. docs/formats.md specifies them."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from checkpoint.errors import CorruptCheckpointError
from checkpoint.runs.retention import Rules
from checkpoint.runs.saves import Kept, Save

NOTES_FILE = "checkpoint.notes.json"
MAX_NOTES_SIZE = 1 << 30
_VERSION = 2

T = TypeVar("T")


class Note(NamedTuple):
    """It belongs to the save that the state file lists with the same name and time."""

    save: Save
    unfinished: bool = False
    replaces: float | None = None  # While unfinished: when the index of that name was written.


class Notes(NamedTuple):
    saves: list[Note]
    rules: Rules
    mirror_has_earlier_run: bool = False  # Whatever it has, until that has been set aside.


class NewerNotes(CorruptCheckpointError):
    """Notes of a later version, which a manager must not replace."""


def parse_notes(data: bytes, path: str) -> Notes:
    try:
        document = json.loads(data)
        if (version := document["version"]) in (1, _VERSION):
            saves, rules = list(map(_parse_note, document["saves"])), _parse_rules(document)
            return Notes(saves, rules, bool(document.get("mirror_has_earlier_run")))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} is damaged ({error!r:.80})") from None
    raise NewerNotes(
        f"{path}: expected version {_VERSION}, found {version!r:.20}; a newer release may read it"
    )


def _optional(kind: Callable[[Any], T], value: Any) -> T | None:
    return None if value is None else kind(value)


def _parse_rules(document: dict[str, Any]) -> Rules:
    return Rules(
        max(int(document.get("max_to_keep") or 0), 0) or None,
        max(int(document["keep_best"]), 0),
        {"min": "min", "max": "max"}[document["best_mode"]],
        float(document.get("preserve_every", 0)),
        bool(document.get("has_mirror")),
    )


def _parse_note(note: dict[str, Any]) -> Note:
    save = Save(
        str(note["name"]),
        float(note["time"]),
        _optional(float, note.get("metric")),
        notes=_optional(json.dumps, note.get("notes")),
        nonfinite=_optional(int, note.get("nonfinite")),
        turned=tuple(map(str, note.get("turned", ()))),
        kept=_optional(Kept, note.get("kept")),
        is_mirrored=bool(note.get("mirrored")),
    )
    return Note(save, bool(note.get("unfinished")), _optional(float, note.get("replaces")))


def encode_notes(notes: Notes) -> bytes:
    head = {"version": _VERSION, **notes.rules._asdict()}
    if notes.mirror_has_earlier_run:
        head["mirror_has_earlier_run"] = True
    saves = ",\n ".join(map(_note_text, notes.saves))
    return f'{json.dumps(head)[:-1]}, "saves": [\n {saves}\n]}}\n'.encode()


# A manager that keeps everything writes the same notes again with each save.
@functools.lru_cache(maxsize=1 << 16)
def _note_text(note: Note) -> str:
    save = note.save
    fields = {
        "name": save.name,
        "time": save.time,
        "metric": save.metric if math.isfinite(save.metric or 0) else str(save.metric),
        "nonfinite": save.nonfinite,
        "turned": save.turned or None,
        "kept": save.kept,
        "mirrored": save.is_mirrored or None,
        "unfinished": note.unfinished or None,
        "replaces": note.replaces,
        "notes": _optional(json.loads, save.notes),
    }
    return json.dumps({name: value for name, value in fields.items() if value is not None})
