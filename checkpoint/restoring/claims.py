"""`Claims`: which saved values have been taken. It keeps no live object alive."""

from __future__ import annotations

from collections.abc import Iterable

from checkpoint.graph import keys
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.report import Report, Settled


def nodes_of(settled: Settled) -> list[int]:
    given = [node for report in settled.known() for node in report.nodes]
    return [pair.node for pair in settled.pairs] + given


class Claims:
    def __init__(self, path: str, graph: SavedGraph, excluded: Iterable[int]) -> None:
        self.path = path
        self._graph = graph
        self._taken = set(excluded)
        self._skipped: set[int] = set()  # They met a live value that they do not fit.
        self._parts: list[str] = []  # What objects left of the nodes that they took.

    def record(self, plan: RestorePlan) -> None:
        self._taken.update(nodes_of(plan.settled()))
        self._skipped.update(pair.node for pair in [*plan.conflicts, *plan.of_another_base])
        self._parts += (
            self._graph.path(node) + keys.ATTRIBUTES + name
            for node, names in plan.leftovers.items()
            for name in names
        )
        self._parts += self.reported(plan.reports)

    def taken_with(self, settled: Settled) -> set[int]:
        """Return the nodes that are taken or excluded once `settled` is counted too."""
        return self._taken.union(nodes_of(settled))

    def reported(self, reports: Iterable[Report]) -> list[str]:
        return [
            keys.join_path(self._graph.path(report.pair.node), path)
            for report in reports
            for path in report.unused
        ]

    def unused(self) -> list[str]:
        """Return the saved paths of the values that no live object has taken."""
        graph = self._graph
        nodes = (graph.attributes.keys() | graph.savers.keys()) - self._taken
        return [*map(graph.path, sorted(nodes)), *self._parts]

    def is_partial(self) -> bool:
        graph = self._graph
        is_all_taken = (
            self._taken.issuperset(graph.attributes) and self._taken >= graph.savers.keys()
        )
        return bool(self._parts or self._skipped or not is_all_taken)

    def only_in_the_file(self) -> list[str]:
        """Return the saved values that are not in memory and were not excluded."""
        paths = [*self.unused(), *map(self._graph.path, sorted(self._skipped))]
        return [path for path in paths if path != keys.SAVE_COUNTER]
