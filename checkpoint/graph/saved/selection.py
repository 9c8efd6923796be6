"""`include` and `exclude`: which nodes of a graph they leave out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from checkpoint.errors import UsageError
from checkpoint.graph.saved.patterns import Found, Pattern
from checkpoint.graph.saved.saved_graph import SavedGraph

Patterns = str | Iterable[str] | None


class Selection:
    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self.include, self.exclude = _patterns(include), _patterns(exclude)
        if include is not None and not self.include:
            raise UsageError(
                "include is empty, which would select nothing; None selects everything"
            )

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def left_out(self, *graphs: SavedGraph) -> list[set[int]]:
        """Return the nodes left out of each graph. Every pattern must match in one of them."""
        for keyword, patterns in ("include", self.include), ("exclude", self.exclude):
            for pattern in patterns:
                if not any(pattern.find(graph) for graph in graphs):
                    raise pattern.no_match(keyword, *graphs)
        return [self._left_out_of(graph) for graph in graphs]

    def prune(self, *graphs: SavedGraph) -> None:
        """Forget the values that are left out, and the left-out names of those that stay."""
        for graph, gone in zip(graphs, self.left_out(*graphs) if self else (), strict=False):
            found = (each for pattern in self.include for each in pattern.find(graph))
            trails = {(at.parent.node, at.name) for f in found for at in f.trail() if at.parent}
            cut = {(f.parent.node, f.name) for f in self.excluded_edges(graph) if f.parent}
            cut |= {(n, name) for n in gone for name in graph.children[n]} - trails
            for node, name in cut:
                if graph.children[node][name] not in gone:
                    del graph.children[node][name]
            # What leads to an included value keeps its type.
            above = {node: graph.forms[node] for node, _ in trails if node in graph.forms}
            graph.leave_out(gone)
            graph.forms |= above

    def excluded_edges(self, graph: SavedGraph) -> list[Found]:
        return [found for pattern in self.exclude for found in pattern.find(graph)]

    def _left_out_of(self, graph: SavedGraph) -> set[int]:
        kept = remaining = not_excluded(graph, self.excluded_edges(graph))
        if self.include:
            found = [each for pattern in self.include for each in pattern.find(graph)]
            starts = [each.node for each in found]
            # A child's reference back to its parent must not bring in the parent.
            above = {at.node for each in found for at in each.trail()} - set(starts)
            kept = remaining & graph.reach(starts, above)
        slots = {
            slot
            for optimizer, references in graph.slots.items()
            for variable, _, slot in references
            if optimizer in kept and variable in remaining
        }
        return graph.reachable() - kept - slots


def _patterns(given: Patterns) -> list[Pattern]:
    return [Pattern(text) for text in ([given] if isinstance(given, str) else given or ())]


def not_excluded(graph: SavedGraph, excluded: Sequence[Found]) -> set[int]:
    """Return the nodes that remain without the edges `excluded`.

    An object goes under all its names. A value stays while an object that holds it by name does;
    a list of variables, as an optimizer or a model may keep, only refers to it.
    """
    if any(found.parent is None for found in excluded):
        return set()
    objects = {found.node for found in excluded if found.node not in graph.attributes}
    edges = {(found.parent.node, found.name) for found in excluded if found.parent}
    reached = graph.reach([graph.root], objects - {graph.root}, edges)
    owned, still_owned = set(), set()
    for parent in graph.origins if excluded else ():
        for name, child in graph.children[parent].items():
            if child in graph.attributes and not name.isdigit():
                owned.add(child)
                if parent in reached and (parent, name) not in edges:
                    still_owned.add(child)
    return reached - (owned - still_owned)
