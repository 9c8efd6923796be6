"""Choosing how a live container is restored, now that its saved node is known."""

from __future__ import annotations

from typing import Any

from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Lister
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.protocol.adapter import Adapter
from checkpoint.values import document
from checkpoint.values.config_types import record_of


def container_adapter_for(
    obj: Any, adapter: Adapter, graph: SavedGraph, node: int, lister: Lister
) -> Adapter:
    """A container with no tensors in it may have been saved as plain data or item by item."""
    is_data = adapter.is_plain or (adapter.is_container and builtin.is_handed(adapter))
    if not is_data or node == NOWHERE or (adapter.is_plain and node in graph.changed_data):
        return adapter
    record = record_of(type(obj))
    if not (record or isinstance(obj, list | dict | tuple)):
        return adapter
    plain = builtin.plain_adapter(obj)
    if document.ATTRIBUTE in graph.attributes.get(node, ()):
        return plain if adapter.keeps_plain_values and lister.is_data(obj) else adapter
    form = graph.forms.get(node)
    if not (graph.children[node] or (form and form.empty_tuples)):
        return adapter
    is_empty = not (record.fields(obj) if record else obj)
    if is_empty and graph.is_data(node):
        return plain  # It takes all that was saved.
    if adapter is plain and graph.children[node]:
        lister.itemized[id(obj)] = obj
        return builtin.container_adapter(obj, "keep")
    return adapter
