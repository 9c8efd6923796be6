"""`Awaited`: the saved children of one node that the live object does not have yet."""

from __future__ import annotations

from collections.abc import Collection

from checkpoint.graph.saved.saved_graph import SavedGraph


class Awaited:
    def __init__(self, graph: SavedGraph, edges: dict[str, int]) -> None:
        self.graph = graph
        self.edges = edges
        # Among named tensors, any new child may be, or hold, a variable whose name is in the file.
        self.takes_any_name = not graph.dialect.has_objects
        self._is_superseded = False

    @property
    def is_over(self) -> bool:
        return self._is_superseded if self.takes_any_name else not self.edges

    def wants(self, name: str) -> bool:
        """Tell whether a new child of this name is worth matching."""
        return self.takes_any_name or name in self.edges

    def yield_to(self, newer: Awaited) -> None:
        """Give up what a later restore would overwrite anyway, so that our files can close."""
        if self.takes_any_name and newer.takes_any_name:
            ours, theirs = self.graph.nodes_by_name, newer.graph.nodes_by_name
            self._is_superseded |= ours.keys() <= theirs.keys()
            return
        for name in self.edges.keys() & newer.edges.keys():
            if newer.graph.covers(newer.edges[name], self.graph, self.edges[name]):
                del self.edges[name]


def awaited_by(
    graph: SavedGraph, edges: dict[str, int], live_names: Collection[str]
) -> Awaited | None:
    """Return what an object with these saved edges and live children may yet be given."""
    waiting = {
        name: node
        for name, node in edges.items()
        if name not in live_names and node != graph.root
        if graph.has_values[node] or graph.is_frozen(node)
    }
    return Awaited(graph, waiting) if waiting or not graph.dialect.has_objects else None
