"""`ckpt history` as a page of plots."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from checkpoint.cli import page
from checkpoint.cli.history import HEADING, UNWANTED, cells, total_text
from checkpoint.cli.output import for_json
from checkpoint.runs.finiteness import NAMES_KEPT
from checkpoint.runs.history import SaveRecord
from checkpoint.support.phrases import clipped, printable, some_of
from checkpoint.tools.norms import RunNorms

_NUMBER = re.compile(r"step=([0-9]{1,15})(?![0-9])|(?<![0-9])([0-9]{1,15})(?:\.ckpt)?$")
_MAX_CELL = 1000  # Characters. `--json` has the notes in full.


def render(history: Sequence[SaveRecord], folder: str, norms: RunNorms) -> str:
    saves = [
        {
            "cells": [clipped(printable(c), _MAX_CELL) for c in cells(record, folder, UNWANTED)],
            "finite": record.finite,
            "turned": _some_turned(record),
            "unreadable": norms.unreadable.get(position),
        }
        for position, record in enumerate(history)
    ]
    _judge_unchecked(saves, norms)
    metric = {i: record.metric for i, record in enumerate(history) if record.metric is not None}
    notes: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for position, record in enumerate(history):
        for name, number in _numbers_in(for_json(record.notes)):
            notes[name or "notes"][position] = number
    plots = [*([("metric", metric)] if metric else []), *notes.items()]
    data = {
        "total": total_text(history),
        "heading": HEADING,
        "saves": saves,
        "numbers": _save_numbers(history),
        "plots": [_series(name, values) for name, values in plots],
        "layers": [
            _series(layer.name, layer.norms) | {"turn": layer.turn, "jump": for_json(layer.jump)}
            for layer in norms.layers
        ],
        "read": norms.read,
        "masks": printable(some_of(norms.masks)),
    }
    return page.render("history", folder, data)


def _some_turned(record: SaveRecord) -> str:
    has_more = (record.nonfinite or 0) > len(record.turned) == NAMES_KEPT
    return printable(some_of(record.turned)) + ", …" * has_more


def _judge_unchecked(saves: list[dict[str, Any]], norms: RunNorms) -> None:
    """Where the folder has no record of a save's finiteness, its norms tell that of its weights."""
    for position in norms.read:
        if (save := saves[position])["finite"] is None:
            turned = [e.name for e in norms.layers if not math.isfinite(e.norms.get(position, 0))]
            save.update(finite=not turned, turned=printable(some_of(turned, 3)))
            text = f"no: {save['turned']}" if turned else "yes (the weights)"
            save["cells"][HEADING.index("finite")] = text


def _numbers_in(notes: Any, name: str = "") -> Iterator[tuple[str, float]]:
    """`notes` has been through `for_json`, which spells NaN and infinity as strings."""
    if isinstance(notes, dict):
        for key, item in notes.items():
            yield from _numbers_in(item, f"{name}/{key}" if name else key)
    elif type(notes) in (int, float) or notes in ("nan", "inf", "-inf"):
        with contextlib.suppress(OverflowError):
            yield name, float(notes)


def _series(name: str, values: Mapping[int, float]) -> dict[str, Any]:
    return {"name": printable(name), "at": list(values), "values": for_json(list(values.values()))}


def _save_numbers(history: Sequence[SaveRecord]) -> list[int] | None:
    """Return the numbers in the saves' names, if each has one and they rise."""
    matches = [_NUMBER.search(record.path.rpartition("/")[2]) for record in history]
    numbers = [int(match[1] or match[2]) for match in matches if match]
    is_rising = all(a < b for a, b in itertools.pairwise(numbers))
    return numbers if is_rising and len(numbers) == len(history) else None
