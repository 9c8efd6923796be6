"""`ckpt ls`."""

from __future__ import annotations

import fnmatch
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from checkpoint.cli.output import columns, counted, size_text, styled
from checkpoint.errors import silenced, storage_errors
from checkpoint.formats import opener
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.manager.ledger import Ledger, ranked
from checkpoint.options import CheckpointOptions
from checkpoint.storage import storage_for
from checkpoint.support.phrases import natural
from checkpoint.tensor.tensors import describe


def stored_size(source: Source, key: str) -> int:
    info = source.info(key)
    if info.dtype.size or not isinstance(source, Bundle):
        return info.dtype.nbytes(info.shape)
    entry = source.tensors[key]
    pieces = (source.index.pieces.get((key, extents)) for extents in entry.slices)
    return entry.size + sum(piece.size for piece in pieces if piece)


def kind_of(source: Source) -> str:
    if not isinstance(source, Bundle):
        return {"v1": "TensorFlow V1"}.get(source.format, source.format)
    shards = f", {source.index.shard_count} shards" * (source.index.shard_count > 1)
    return ("objects" if source.find(keys.GRAPH_KEY) else "named tensors") + shards


def report(
    source: Source, given: str, pattern: str | None, options: CheckpointOptions
) -> dict[str, Any]:
    def matches(key: str) -> bool:
        spellings = key, key.removesuffix(keys.VARIABLE_SUFFIX)
        return (
            not pattern or pattern in key or any(fnmatch.fnmatchcase(s, pattern) for s in spellings)
        )

    tensors: list[dict[str, Any]] = [
        {
            "key": key,
            "dtype": info.dtype.name,
            "shape": info.shape,
            "bytes": stored_size(source, key),
        }
        for key in sorted(filter(matches, source.tensors), key=natural)
        for info in [source.info(key)]
    ]
    return {
        "path": source.path,
        "kind": kind_of(source),
        "saves": _saves(given, source.path, options),
        "tensors": tensors,
        "elements": sum(math.prod(t["shape"]) for t in tensors if t["key"] != keys.GRAPH_KEY),
        "bytes": sum(t["bytes"] for t in tensors),
    }


def _saves(folder: str, latest: str, options: CheckpointOptions) -> list[dict[str, Any]]:
    storage = storage_for(folder, options)
    with storage_errors(f"read {folder}"), silenced():  # Opening it has given the warnings.
        if not storage.is_folder(folder):
            return []
        ledger = Ledger(storage, folder, 0)
        paths = opener.scan(storage, folder)
    by_metric = [s for s in ranked(ledger.saves, ledger.best_mode) if ledger.path(s.name) in paths]
    metrics = {ledger.path(save.name): save.metric for save in by_metric}
    best = next(iter(metrics), None)
    return [
        {
            "name": os.path.basename(p),
            "metric": metrics.get(p),
            "latest": p == latest,
            "best": p == best,
        }
        for p in paths
    ]


def lines(document: dict[str, Any]) -> Iterator[str]:
    if len(document["saves"]) > 1:
        yield styled(counted(len(document["saves"]), "save"), bold=True)
        rows = [
            [
                "",
                save["name"],
                "" if save["metric"] is None else f"metric {save['metric']:g}",
                ", ".join(m for m in ("latest", "best") if save[m]),
            ]
            for save in document["saves"]
        ]
        yield from [*columns(rows), ""]
    yield styled(f"{document['path']} ({document['kind']})", bold=True)
    # On a screen the same long ending on every key hides what differs.
    ending = keys.VARIABLE_SUFFIX if sys.stdout.isatty() else ""
    tensors = document["tensors"]
    yield from columns(
        [
            [describe(t["dtype"], t["shape"]), size_text(t["bytes"]), t["key"].removesuffix(ending)]
            for t in tensors
        ],
        right=[1],
    )
    totals = [counted(len(tensors), "tensor"), counted(document["elements"], "element")]
    yield styled(", ".join([*totals, size_text(document["bytes"])]), bold=True)
    if ending and any(t["key"].endswith(ending) for t in tensors):
        yield styled(f"Keys of variables end in {ending}.", dim=True)
