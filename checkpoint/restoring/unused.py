"""Telling the saved values that may wait for an object from those that nothing will ever take."""

from __future__ import annotations

from collections.abc import Iterator

from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.protocol.adapter import Kind, OptimizerAdapter, TensorAdapter
from checkpoint.restoring.ledger import Outcome
from checkpoint.restoring.plan import RestorePlan


def leftovers(outcome: Outcome, match: Match, plan: RestorePlan) -> list[str]:
    """Return the saved paths of what a matched object has no place for.

    The children of a `Trackable` are not among them. They wait, as in TensorFlow, which also lets
    a `Checkpoint` read only some of a file.
    """
    graph = outcome.graph
    if graph.may_have_spare_values and (outcome.request.include or outcome.request.exclude):
        return []  # The selection does not say which of such names it leaves out.
    others = [p for p in match.pairs if not isinstance(p.adapter, builtin.TrackableAdapter)]
    is_exact = graph.has_forms or not (graph.has_objects or graph.may_have_spare_values)
    # Without forms, a saved list of tensors looks like one of variables. The company that it keeps
    # tells which is likelier.
    suspect = is_exact or any(p.adapter.value_kind is Kind.TENSOR for p in others)
    starts = [
        node
        for pair, awaited in match.waiting.items()
        for name, node in awaited.edges.items()
        if not _may_wait(graph, pair, name, node, suspect)
    ]
    ruled_out = {*plan.restored, *plan.conflicts, *plan.excluded} if others else ()
    starts += (p.node for p in others if p not in ruled_out and p.node in graph.attributes)
    starts += (slot for pair in others for slot in _slots_that_cannot_wait(graph, pair))
    paths = outcome.claims.reported(plan.reports)
    if starts:
        taken = outcome.claims.taken_with(plan.settled())
        found = graph.reach(starts, barred={pair.node for pair in match.pairs})
        nodes = found & (graph.attributes.keys() | graph.savers.keys()) - taken
        paths = [*map(graph.path, sorted(nodes)), *paths]
    return paths + [path for pair in others for path in _empty_containers(graph, pair)]


def _may_wait(graph: SavedGraph, pair: Pair, name: str, node: int, suspect: bool) -> bool:
    adapter = pair.adapter
    if isinstance(adapter, builtin.TrackableAdapter):
        return pair.is_root or adapter.hands_over(pair.obj, name) or not graph.is_loose_data(node)
    if pair.is_root and _is_attached(graph, pair.node, name, node):
        return True
    if isinstance(adapter, TensorAdapter):  # TensorFlow 1 names a slot like a variable's child.
        return graph.may_have_spare_values
    if not isinstance(adapter, builtin.ListAdapter | builtin.DictAdapter):
        return False
    if graph.kind_of(node) == "trackable":
        return True
    if adapter.keeps_plain_values:
        return not (suspect or pair.obj or (pair.parent and pair.parent.adapter.keeps_plain_values))
    if adapter.warns_of_plain_values:
        return not graph.has_forms
    return not graph.is_loose_data(node)  # This container belongs to a `Trackable`.


def _is_attached(graph: SavedGraph, root: int, name: str, node: int) -> bool:
    """Tell whether a child of the saved root lay beside the root object, and not in it."""
    if name == keys.SAVE_COUNTER or graph.may_have_spare_values:
        return True
    return name not in graph.own_edges(root) if graph.has_forms else node in graph.slots


def _slots_that_cannot_wait(graph: SavedGraph, pair: Pair) -> Iterator[int]:
    adapter = pair.adapter
    if pair.node in graph.slots and not (
        isinstance(adapter, OptimizerAdapter) and adapter.variables(pair.obj) is None
    ):
        yield from (slot for _, _, slot in graph.slots[pair.node])


def _empty_containers(graph: SavedGraph, pair: Pair) -> list[str]:
    """Nested containers without values are saved as in TensorFlow, without their types."""
    is_handed = pair.adapter.keeps_plain_values and isinstance(pair.obj, list | dict | tuple)
    if not is_handed or pair.obj or pair.node == NOWHERE or pair.is_root or graph.has_forms:
        return []
    valueless = (c for c in graph.children[pair.node].values() if not graph.has_values[c])
    return list(map(graph.path, valueless))
