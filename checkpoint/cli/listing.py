"""`ckpt ls`: the tensors of a checkpoint, and the saves of a run folder."""

from __future__ import annotations

import fnmatch
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from checkpoint.cli.output import columns, counted, size_text, styled
from checkpoint.errors import silenced, storage_errors
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.options import CheckpointOptions
from checkpoint.runs import listing
from checkpoint.runs.records import Ledger, ranked
from checkpoint.storage import pathnames, storage_for
from checkpoint.support.phrases import natural
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import describe


class ListedTensor(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    bytes: int


class ListedSave(NamedTuple):
    name: str
    metric: float | None
    latest: bool
    best: bool


class Listing(NamedTuple):
    """What `ls` found. The field names, here and in the nested records, are those of its JSON."""

    path: str
    kind: str
    saves: list[ListedSave]
    tensors: list[ListedTensor]
    elements: int
    bytes: int


def list_checkpoint(
    source: Source, given: str, pattern: str | None, options: CheckpointOptions
) -> Listing:
    def matches(key: str) -> bool:
        spellings = key, key.removesuffix(keys.VARIABLE_SUFFIX)
        return (
            not pattern or pattern in key or any(fnmatch.fnmatchcase(s, pattern) for s in spellings)
        )

    tensors = []
    for key in sorted(filter(matches, source.tensors), key=natural):
        info = source.info(key)
        tensors.append(ListedTensor(key, info.dtype.name, info.shape, source.stored_size(key)))
    return Listing(
        source.path,
        source.description,
        _saves(given, source.path, options),
        tensors,
        elements=sum(math.prod(each.shape) for each in tensors if each.key != keys.GRAPH_KEY),
        bytes=sum(each.bytes for each in tensors),
    )


def _saves(folder: str, latest: str, options: CheckpointOptions) -> list[ListedSave]:
    storage = storage_for(folder, options)
    with storage_errors(f"read {folder}"), silenced():  # Opening the run has already warned.
        if not storage.is_folder(folder):
            return []
        ledger = Ledger(storage, folder, 0)
        paths = listing.scan(storage, folder)
    by_metric = [s for s in ranked(ledger.saves, ledger.best_mode) if ledger.path(s.name) in paths]
    metrics = {ledger.path(save.name): save.metric for save in by_metric}
    best = next(iter(metrics), None)
    return [
        ListedSave(pathnames.basename(p), metrics.get(p), p == latest, p == best) for p in paths
    ]


def _save_row(save: ListedSave) -> list[str]:
    metric = "" if save.metric is None else f"metric {save.metric:g}"
    marks = [mark for mark, applies in (("latest", save.latest), ("best", save.best)) if applies]
    return ["", save.name, metric, ", ".join(marks)]


def lines(listing: Listing) -> Iterator[str]:
    if len(listing.saves) > 1:
        yield styled(counted(len(listing.saves), "save"), bold=True)
        yield from [*columns(list(map(_save_row, listing.saves))), ""]
    yield styled(f"{listing.path} ({listing.kind})", bold=True)
    # In a terminal, drop the long suffix that all variables' keys share, as it hides what differs.
    ending = keys.VARIABLE_SUFFIX if sys.stdout.isatty() else ""
    tensors = listing.tensors
    yield from columns(
        [
            [describe(t.dtype, t.shape), size_text(t.bytes), t.key.removesuffix(ending)]
            for t in tensors
        ],
        right=[1],
    )
    totals = [counted(len(tensors), "tensor"), counted(listing.elements, "element")]
    yield styled(", ".join([*totals, size_text(listing.bytes)]), bold=True)
    if ending and any(t.key.endswith(ending) for t in tensors):
        yield styled(f"Keys of variables end in {ending}.", dim=True)
