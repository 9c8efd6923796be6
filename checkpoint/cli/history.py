"""`ckpt history` and `ckpt prune` as text."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterator, Sequence

from checkpoint.cli.output import columns, counted, for_json, size_text, styled
from checkpoint.runs.finiteness import NAMES_KEPT
from checkpoint.runs.history import SaveRecord
from checkpoint.storage import pathnames
from checkpoint.support.phrases import clipped


def finiteness_text(record: SaveRecord) -> str:
    if record.turned:
        more = ", …" if (record.nonfinite or 0) > len(record.turned) == NAMES_KEPT else ""
        return f"no: {', '.join(record.turned)}{more}"
    if record.nonfinite:
        return f"yes, but for {record.nonfinite:,} that never " + (
            "was" if record.nonfinite == 1 else "were"
        )
    return "yes" if record.finite else "not checked"


def notes_text(record: SaveRecord) -> str:
    def text(value: object) -> str:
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


def _row(record: SaveRecord, folder: str, if_unwanted: str) -> list[str]:
    return [
        record.path.removeprefix(pathnames.join(folder, "")),
        _time_text(record.time),
        size_text(record.size),
        "" if record.metric is None else f"{record.metric:g}",
        clipped(finiteness_text(record), 60),
        ", ".join(record.kept) or if_unwanted,
        clipped(notes_text(record)),
    ]


def _table(history: Sequence[SaveRecord], folder: str, if_unwanted: str) -> Iterator[str]:
    heading = ["save", "time", "size", "metric", "finite", "kept as", "notes"]
    rows = (_row(record, folder, if_unwanted) for record in history)
    first, *others = columns([heading, *rows], right=[2, 3])
    yield styled(first, bold=True)
    yield from others


def _total(history: Sequence[SaveRecord]) -> str:
    return f"{counted(len(history), 'save')}, {size_text(sum(each.size for each in history))}"


def history_lines(history: Sequence[SaveRecord], folder: str) -> Iterator[str]:
    yield from _table(history, folder, "(goes with the next save)")
    yield styled(_total(history), bold=True)


def pruning_lines(history: Sequence[SaveRecord], folder: str, dry_run: bool) -> Iterator[str]:
    yield from _table(history, folder, "(to delete)" if dry_run else "(deleted)")
    gone, kept = [r for r in history if not r.kept], [r for r in history if r.kept]
    verbs = ("Would delete", "keep") if dry_run else ("Deleted", "kept")
    yield styled(f"{verbs[0]} {_total(gone)}, and {verbs[1]} {_total(kept)}", bold=True)
