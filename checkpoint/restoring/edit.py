"""What `include` and `exclude` leave out of a restore, among live objects and saved values."""

from __future__ import annotations

from collections.abc import Sequence, Set

import attrs

from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.selection import Selection


@attrs.frozen
class Exclusion:
    saved_nodes: Set[int]
    paths: Sequence[str]  # Of the live values, in the order of the walk.
    _places: Set[str]
    _objects: Set[int]  # By `id`.
    _slots_follow: bool

    def covers(self, pair: Pair) -> bool:
        if pair.variable and self._slots_follow and self.covers(pair.variable):
            return True
        if pair.adapter.has_identity:
            return id(pair.obj) in self._objects
        return pair.path in self._places


def exclude(selection: Selection, skip_slots: bool, graph: SavedGraph, walk: Walk) -> Exclusion:
    """Apply the selection to both sides. `graph` forgets the values that are left out."""
    live = _as_graph(walk)
    saved_out, live_out = selection.left_out(graph, live) if selection else (set(), set())
    if skip_slots:
        saved_out |= graph.slot_origins.keys()
        live_out |= set(range(walk.first_slot, len(walk.objects)))
    values = sorted(live_out & live.attributes.keys())
    paths = list(map(walk.path, values))
    objects = {id(walk.objects[node]) for node in values if walk.adapters[node].has_identity}
    # Including only an optimizer restores its slots, although their variables are left out.
    return Exclusion(graph.deselect(saved_out), paths, set(paths), objects, not selection.include)


def exclude_pairs(pairs: Sequence[Pair]) -> Exclusion:
    places = {pair.path for pair in pairs}
    return Exclusion(set(), [], places, {id(pair.obj) for pair in pairs}, False)


def _as_graph(walk: Walk) -> SavedGraph:
    """Return the live objects as a graph that patterns can search."""
    graph = SavedGraph()
    graph.children = [dict(edges) for edges in walk.edges]
    graph.attributes = {node: {} for node in value_nodes(walk)}
    graph.slots = walk.slots
    return graph
