"""Explaining a restore that matched nothing."""

from __future__ import annotations

from checkpoint.errors import some_of
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.saved import SavedGraph
from checkpoint.graph.walk import Walk


def nothing_matched(source: Source, graph: SavedGraph, walk: Walk) -> str:
    saved = [graph.path(node) for node in graph.value_nodes()[:4]]
    live = [path for path in walk.paths()[1:] if path != keys.SAVE_COUNTER]
    return (
        f"nothing in {source.path} matches the live objects. It has {some_of(saved, 3)}; "
        f"the live objects are {some_of(live, 3)}"
    )
