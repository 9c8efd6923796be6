"""`Outcome`: what became of each value in a restore, from which every report is made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.graph import keys
from checkpoint.graph.live.values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.restoring.exclusion import Exclusion
from checkpoint.restoring.request import Request
from checkpoint.restoring.restore_plan import RestorePlan


class Outcome:
    """It outlives the open files, so it keeps only their index."""

    def __init__(
        self, catalog: Catalog, unedited: SavedGraph, request: Request, exclusion: Exclusion | None
    ) -> None:
        self.path = catalog.source.path
        self.infos = catalog.source.tensors
        self.graph = catalog.graph
        self.unedited = unedited  # The graph before the recipe and the renames.
        self.request = request
        self.restored: list[Pair] = []
        self.mismatched: dict[Pair, str] = {}  # Those skipped because they do not fit, and why.
        self.excluded = dict.fromkeys(exclusion.paths if exclusion else ())  # Live paths.
        self.takers: dict[int, Pair] = {}  # By node, if the graph's values have only one each.
        self.itemized: dict[int, Any] = {}  # As in `Lister`.
        self.matched_below_root = False
        self._excluded_nodes = set(exclusion.saved_nodes if exclusion else ())
        self._leftovers: dict[int, Iterable[str]] = {}

    def record(self, match: Match, plan: RestorePlan) -> None:
        self.restored += plan.restored
        self.mismatched |= plan.conflicts
        self.excluded |= dict.fromkeys(pair.path for pair in plan.excluded)
        self._excluded_nodes.update(pair.node for pair in plan.excluded)
        self._leftovers |= plan.leftovers
        if self.graph.values_have_one_taker:
            self.takers |= {pair.node: pair for pair in plan.restored}
        trivial = self.graph.root, NOWHERE
        self.matched_below_root |= any(pair.node not in trivial for pair in match.pairs)

    def settled(self) -> list[Pair]:
        return [*self.restored, *self.mismatched]

    def missing(self, walk: Walk, settled: list[Pair], base: str = "") -> dict[str, int]:
        """Return the values in `walk` that are not among the pairs `settled`: path -> node."""
        objects = {id(pair.obj) for pair in settled if pair.obj is not None}
        nodes = [
            node
            for node in value_nodes(walk)
            if id(walk.objects[node]) not in objects or not walk.adapters[node].has_identity
        ]
        if not nodes:
            return {}
        # An object that is replaced rather than filled is known by its path.
        places = self.excluded.keys() | {
            pair.path
            for pair in settled
            if pair.obj is None or pair.adapter.immutable or not pair.adapter.has_identity
        }
        paths = walk.paths()
        found = {keys.join_path(base, paths[node]): node for node in nodes}
        return {path: node for path, node in found.items() if path not in places}

    def taken_nodes(self, settled: Iterable[Pair]) -> set[int]:
        return {pair.node for pair in settled} | self._excluded_nodes

    def unused(self) -> list[str]:
        """Return the saved paths of the values that no live object has taken."""
        taken = self.taken_nodes(self.settled())
        paths = []
        for node in self.graph.value_nodes():
            if node not in taken:
                paths.append(self.graph.path(node))
            for name in self._leftovers.get(node, ()):
                paths.append(self.graph.path(node) + keys.ATTRIBUTES + name)
        return paths
