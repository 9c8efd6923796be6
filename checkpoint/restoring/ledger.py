"""`Outcome`: what became of each value in a restore, from which every report is made."""

from __future__ import annotations

from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import TrackableAdapter
from checkpoint.graph.live.negotiation import Substitute
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.restoring.claims import Claims
from checkpoint.restoring.edit import Exclusion
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.report import Report, Settled
from checkpoint.restoring.request import Request
from checkpoint.restoring.steps.python_states import is_own_data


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
        self.reports: list[Report] = []
        self.claims = Claims(self.path, self.graph, exclusion.saved_nodes if exclusion else ())

    def record(self, match: Match, plan: RestorePlan) -> None:
        self.restored += plan.restored
        self.mismatched |= plan.conflicts
        self.excluded |= dict.fromkeys([*(pair.path for pair in plan.excluded), *match.unstored])
        self.reports += plan.reports
        self.claims.record(plan)
        if self.graph.values_have_one_taker:
            self.takers |= {pair.node: pair for pair in plan.restored}
        trivial = self.graph.root, NOWHERE
        self.matched_below_root |= any(pair.node not in trivial for pair in match.pairs)

    def settled(self) -> Settled:
        return Settled([*self.restored, *self.mismatched], self.reports)

    def missing(self, walk: Walk, settled: Settled, base: str = "") -> dict[str, int | None]:
        """Return the values in `walk` that `settled` lacks: path -> node, if it is one."""
        reported = (keys.join_path(r.pair.path, p) for r in settled.reports for p in r.missing)
        return self._unpaired(walk, settled, base) | dict.fromkeys(reported)

    def _unpaired(self, walk: Walk, settled: Settled, base: str) -> dict[str, int]:
        objects = {id(pair.obj) for pair in settled.pairs if pair.obj is not None}
        nodes = [n for n in value_nodes(walk) if _identity(walk, n) not in objects]
        if self.request.options.experimental_skip_slot_variables:
            nodes = [node for node in nodes if node < walk.first_slot]
        nodes = [node for node in nodes if not is_own_data(walk, node)]
        if not nodes:
            return {}
        # An object that is replaced rather than filled is known by its path.
        places = self.excluded.keys() | {
            pair.path
            for pair in settled.pairs
            if pair.obj is None or pair.adapter.immutable or not pair.adapter.has_identity
        }
        # So is all that lies beneath an object that took its values at once.
        whole = {report.pair.path for report in settled.known()}
        beneath = _beneath(walk, whole, base) if whole else set()
        found = {keys.join_path(base, walk.path(n)): n for n in nodes if n not in beneath}
        return {path: node for path, node in found.items() if path not in places}


def _identity(walk: Walk, node: int) -> int | None:
    adapter = walk.adapters[node]
    if adapter.has_identity:
        return id(walk.objects[node])
    return id(adapter.variable) if isinstance(adapter, Substitute) else None


def _beneath(walk: Walk, paths: set[str], base: str) -> set[int]:
    """Return the nodes at `paths` and under them, but no `Trackable`, which restores itself."""
    endings = {path.rpartition("/")[2] for path in paths}
    found: set[int] = set()
    for node, (parent, name) in enumerate(zip(walk.parents, walk.names, strict=True)):
        may_be_one = not node or name.rpartition("/")[2] in endings
        is_inside = parent in found or (
            may_be_one and keys.join_path(base, walk.path(node)) in paths
        )
        if is_inside and not isinstance(walk.adapters[node], TrackableAdapter):
            found.add(node)
    return found
