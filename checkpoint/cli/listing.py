"""`ckpt ls`: the tensors of a checkpoint, and the saves of a run folder."""

from __future__ import annotations

import fnmatch
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from checkpoint.cli.output import columns, counted, size_text, styled
from checkpoint.errors import storage_errors
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.rank_keys import copies_among
from checkpoint.options import CheckpointOptions
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.records import Records
from checkpoint.runs.retention import ranked
from checkpoint.storage import storage_for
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


class Contents(NamedTuple):
    """What `ls` found. The field names, here and in the nested records, are those of its JSON."""

    path: str
    kind: str
    saves: list[ListedSave]
    tensors: list[ListedTensor]
    elements: int
    bytes: int


def list_checkpoint(
    source: Source, given: str, pattern: str | None, options: CheckpointOptions
) -> Contents:
    def matches(key: str) -> bool:
        spellings = key, key.removesuffix(keys.VARIABLE_SUFFIX)
        return (
            not pattern or pattern in key or any(fnmatch.fnmatchcase(s, pattern) for s in spellings)
        )

    tensors = []
    for key in sorted(filter(matches, source.tensors), key=natural):
        info = source.info(key)
        tensors.append(ListedTensor(key, info.dtype.name, info.shape, source.stored_size(key)))
    return Contents(
        source.path,
        source.description,
        _saves(given, source.path, options),
        tensors,
        elements=sum(math.prod(each.shape) for each in tensors if each.key != keys.GRAPH_KEY),
        bytes=sum(each.bytes for each in tensors),
    )


def _saves(folder: str, latest: str, options: CheckpointOptions) -> list[ListedSave]:
    storage = storage_for(folder, options)
    with storage_errors(f"read {folder}"):
        if not storage.is_folder(folder):
            return []
        records, listing = Records(storage, folder), Listing(storage, folder)
        saves = list(committed(listing.prefixes(records))) or list(committed(listing.folders()))
    best = next(iter(ranked(saves, records.rules.best_mode)), None)
    return [ListedSave(s.name, s.metric, s.path == latest, s is best) for s in reversed(saves)]


def _save_row(save: ListedSave) -> list[str]:
    metric = "" if save.metric is None else f"metric {save.metric:g}"
    marks = [mark for mark, applies in (("latest", save.latest), ("best", save.best)) if applies]
    return ["", save.name, metric, ", ".join(marks)]


def lines(listing: Contents) -> Iterator[str]:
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
    if own := copies_among(t.key for t in tensors):
        yield f"The ranks differed in {counted(len(own), 'tensor')}. --rank N shows one rank's."
    if ending and any(t.key.endswith(ending) for t in tensors):
        yield styled(f"Keys of variables end in {ending}.", dim=True)
