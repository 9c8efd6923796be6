"""Choosing how a live object is restored, now that its saved node is known."""

from __future__ import annotations

from typing import Any

from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.negotiation import Negotiator, Saved
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.protocol.adapter import Adapter
from checkpoint.values import document
from checkpoint.values.config_types import record_of


class Translator(Negotiator):
    """For objects whose framework writes files of its own, with other names for their values."""

    def translate(self, obj: Any, graph: SavedGraph, node: int) -> Adapter:
        """Return the adapter that restores `obj`, and give `node` edges for what that lists."""
        raise NotImplementedError


def adapter_for(
    obj: Any, adapter: Adapter, graph: SavedGraph, node: int, lister: Lister
) -> Adapter:
    if node == NOWHERE:
        return adapter
    if isinstance(adapter, Translator):
        return adapter.translate(obj, graph, node)
    if isinstance(adapter, Negotiator):
        is_plain = document.ATTRIBUTE in graph.attributes.get(node, ()) or graph.is_data(node)
        predates_forms = graph.has_objects and not graph.has_forms
        return adapter.for_saved(obj, Saved(graph.forms.get(node), is_plain, predates_forms))
    is_handed = adapter.keeps_plain_values or adapter.warns_of_plain_values
    if isinstance(adapter, builtin.PlainAdapter) or (
        is_handed and isinstance(adapter, builtin.ContainerAdapter)
    ):
        return _for_container(obj, adapter, graph, node, lister)
    return adapter


def _for_container(
    obj: Any, adapter: Adapter, graph: SavedGraph, node: int, lister: Lister
) -> Adapter:
    """A container with no tensors in it may have been saved as plain data or item by item."""
    record = record_of(type(obj))
    if not (record or isinstance(obj, list | dict | tuple)):
        return adapter
    plain = builtin.plain_adapter(obj)
    if document.ATTRIBUTE in graph.attributes.get(node, ()):
        return plain if adapter.keeps_plain_values and lister.is_plain(obj) else adapter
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
