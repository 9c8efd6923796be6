"""Splitting the saved values that nothing has taken into the waiting and the unused.

The children of a `Trackable` wait, as in TensorFlow, which also lets a `Checkpoint` read only some
of a file. Those of a module, an optimizer or plain data cannot be given to it later.
"""

from __future__ import annotations

from collections.abc import Iterator

from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.protocol.adapter import Kind, OptimizerAdapter
from checkpoint.protocol.registry import frameworks
from checkpoint.restoring.ledger import Fate, Ledger, Remark
from checkpoint.tensor.tag import Tag


def enter_unused(ledger: Ledger) -> None:
    graph, dialect, request = ledger.graph, ledger.graph.dialect, ledger.request
    if dialect.may_have_spare_values and (request.include or request.exclude):
        return  # The selection does not say which of such names it leaves out.
    others = [pair for pair in ledger.pairs if not pair.adapter.is_trackable]
    # Without forms, a saved list of tensors looks like one of variables. It is taken for data if
    # the live objects have bare tensors too.
    is_exact = not (dialect.is_untyped or dialect.may_have_spare_values)
    may_be_data = is_exact or any(pair.adapter.value_kind is Kind.TENSOR for pair in others)
    starts = [
        node
        for pair, awaited in ledger.waiting.items()
        for name, node in awaited.edges.items()
        if not _may_wait(graph, pair, name, node, may_be_data)
    ]
    starts += (p.node for p in others if p not in ledger.live and p.node in graph.attributes)
    starts += (slot for pair in others for slot in _slots_that_cannot_wait(graph, pair))
    if starts:
        found = graph.reach(starts, barred={pair.node for pair in ledger.pairs})
        values = (node for node in found if node in graph.attributes or node in graph.savers)
        ledger.enter_saved(Fate.UNUSED, [node for node in values if not ledger.is_taken(node)])
    if empty := [path for pair in others for path in _empty_containers(graph, pair)]:
        ledger.remarks[Remark.EMPTY_CONTAINER] += empty


def is_loose_data(graph: SavedGraph, node: int) -> bool:
    """Tell whether a node is tensors, bare or in lists, that are known to be nobody's parameters.

    On a `Trackable` those are a history or a best result, and no weights to be built later.
    """
    if graph.kind_of(node) in (None, "trackable"):
        return False
    forms = map(graph.forms.get, graph.reach([node], {graph.root}))
    tags = [form and form.tag for form in forms if not (form and form.type == "container")]
    return bool(tags) and all(tag and _is_no_parameter(tag) for tag in tags)


def _is_no_parameter(tag: Tag) -> bool:
    framework = frameworks().get(tag.family)
    return bool(framework and framework.marks_parameters and not tag.is_parameter)


def _may_wait(graph: SavedGraph, pair: Pair, name: str, node: int, may_be_data: bool) -> bool:
    adapter = pair.adapter
    if isinstance(adapter, builtin.TrackableAdapter):
        return pair.is_root or pair.obj._hands_over(name) or not is_loose_data(graph, node)
    if pair.is_root and _is_attached(graph, pair.node, name, node):
        return True
    if adapter.value_kind is Kind.TENSOR:  # TensorFlow 1 names a slot like a variable's child.
        return graph.dialect.may_have_spare_values
    if not isinstance(adapter, builtin.ListAdapter | builtin.DictAdapter):
        return False
    if graph.kind_of(node) == "trackable":
        return True
    if adapter.keeps_plain_values:
        return not (
            may_be_data or pair.obj or (pair.parent and pair.parent.adapter.keeps_plain_values)
        )
    if adapter.is_mixed:
        return not graph.dialect.has_forms
    return not is_loose_data(graph, node)  # This container belongs to a `Trackable`.


def _is_attached(graph: SavedGraph, root: int, name: str, node: int) -> bool:
    """Tell whether a child of the saved root lay beside the root object, and not in it."""
    if name == keys.SAVE_COUNTER or graph.dialect.may_have_spare_values:
        return True
    return name not in graph.own_edges(root) if graph.dialect.has_forms else node in graph.slots


def _slots_that_cannot_wait(graph: SavedGraph, pair: Pair) -> Iterator[int]:
    adapter = pair.adapter
    if pair.node in graph.slots and not (
        isinstance(adapter, OptimizerAdapter) and adapter.variables(pair.obj) is None
    ):
        yield from (slot for _, _, slot in graph.slots[pair.node])


def _empty_containers(graph: SavedGraph, pair: Pair) -> list[str]:
    """Nested containers without values are saved as in TensorFlow, without their types."""
    is_handed = pair.adapter.keeps_plain_values and isinstance(pair.obj, list | dict | tuple)
    if not is_handed or pair.obj or pair.node == NOWHERE or pair.is_root or graph.dialect.has_forms:
        return []
    valueless = (c for c in graph.children[pair.node].values() if not graph.has_values[c])
    return list(map(graph.path, valueless))
