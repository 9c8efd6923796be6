"""The limit on dotted names. Shared parts can give a small graph any number of them."""

from __future__ import annotations

from collections.abc import Collection

from checkpoint.errors import over_limit
from checkpoint.graph.saved.saved_graph import SavedGraph

_FURTHER_NAMES = 1_000_000
_LONG = 1000  # A name counts again for so many characters, or depth would cost its square.


class NameCount:
    """A graph with no shared parts has one name for each edge, and those are always allowed."""

    def __init__(self, graph: SavedGraph) -> None:
        self._graph, self._count, self._limit = graph, 0, _FURTHER_NAMES
        self._has_counted_edges = False

    def add(self, path: str, children: Collection[str]) -> None:
        """Count the names beneath `path`, before they are made."""
        self._count += len(children) * (1 + len(path) // _LONG)
        if self._count > self._limit and not self._has_counted_edges:
            self._limit += sum(map(len, self._graph.children))
            self._has_counted_edges = True
        if self._count > self._limit:
            raise over_limit("a state dict of its shared parts", None, self._limit, "names")
