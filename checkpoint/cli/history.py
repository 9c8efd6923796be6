"""`ckpt history` and `ckpt prune` as text."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterator, Sequence

from checkpoint.cli.output import columns, counted, for_json, size_text, styled
from checkpoint.runs.history import NOT_MANAGED, SaveRecord
from checkpoint.storage import pathnames
from checkpoint.support.phrases import clipped

HEADING = ("save", "time", "size", "metric", "finite", "kept as", "notes")
UNWANTED = "(goes with the next save)"


def finiteness_text(record: SaveRecord) -> str:
    if record.turned:
        return f"no: {record.turned[0]}" + " and more" * (len(record.turned) > 1)
    if record.nonfinite:
        verb = "was" if record.nonfinite == 1 else "were"
        return f"yes ({counted(record.nonfinite, 'tensor')} never {verb})"
    return "yes" if record.finite else "not checked"


def notes_text(record: SaveRecord) -> str:
    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:g}"
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    notes = for_json(record.notes)
    if isinstance(notes, dict):
        return ", ".join(f"{name}={text(value)}" for name, value in notes.items())
    return "" if notes is None else text(notes)


def _time_text(time: float | None) -> str:
    try:
        return "" if time is None else f"{datetime.datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):
        return str(time)


def cells(record: SaveRecord, folder: str, if_unwanted: str) -> list[str]:
    return [
        record.path.removeprefix(pathnames.join(folder, "")),
        _time_text(record.time),
        size_text(record.size),
        "" if record.metric is None else f"{record.metric:g}",
        finiteness_text(record),
        ", ".join(record.kept) or if_unwanted,
        notes_text(record),
    ]


def _table(history: Sequence[SaveRecord], folder: str, if_unwanted: str) -> Iterator[str]:
    rows = (cells(record, folder, if_unwanted) for record in history)
    short = (
        [*row, clipped(finite, 60), kept, clipped(notes)] for *row, finite, kept, notes in rows
    )
    first, *others = columns([HEADING, *short], right=[2, 3])
    yield styled(first, bold=True)
    yield from others


def total_text(history: Sequence[SaveRecord]) -> str:
    return f"{counted(len(history), 'save')}, {size_text(sum(each.size for each in history))}"


def history_lines(history: Sequence[SaveRecord], folder: str) -> Iterator[str]:
    yield from _table(history, folder, UNWANTED)
    yield styled(total_text(history), bold=True)


def pruning_lines(history: Sequence[SaveRecord], folder: str, dry_run: bool) -> Iterator[str]:
    yield from _table(history, folder, "(to delete)" if dry_run else "(deleted)")
    gone, kept = [r for r in history if not r.kept], [r for r in history if r.kept]
    if any(NOT_MANAGED in record.kept for record in kept):
        yield "Saves that are not managed are in no manager's rotation, and are never pruned."
    verbs = ("Would delete", "keep") if dry_run else ("Deleted", "kept")
    yield styled(f"{verbs[0]} {total_text(gone)}, and {verbs[1]} {total_text(kept)}", bold=True)
