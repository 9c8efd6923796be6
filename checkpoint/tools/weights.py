"""Telling a model's weights from the rest of a checkpoint."""

from __future__ import annotations

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.data_graph import is_module
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.patterns import Found
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.values import document


def keep_only_weights(catalog: Catalog, training: list[Found]) -> None:
    """Drop what the edges `training` lead to, all slots, and all that holds no numbers."""
    graph = catalog.graph
    edits.drop(graph, training)
    unwanted = set(graph.slot_origins) | graph.savers.keys()
    unwanted |= {node for node in graph.attributes if not _holds_weights(catalog, node)}
    graph.leave_out(unwanted)


def _holds_weights(catalog: Catalog, node: int) -> bool:
    graph = catalog.graph
    stored = [graph.tensor_key(node) or ""]
    # A module may have tensors inside plain data, such as its packed quantized weights.
    if document.ATTRIBUTE in graph.attributes[node] and node in graph.origins:
        parent, name = graph.origins[node]
        if is_module(graph, parent) and name in graph.own_edges(parent):
            stored = list(graph.attributes[node].values())
    return any(info and info.dtype.size for info in map(catalog.source.find, stored))


def maybe_scaled(catalog: Catalog) -> list[int]:
    """Return the floats of 8 bits or fewer, which are seldom of use without a scale.

    No file format says which tensor is that scale, or whether to multiply or divide by it.
    """
    graph, found = catalog.graph, []
    for node in sorted(graph.attributes.keys() & graph.reachable()):
        info, form = catalog.source.find(graph.tensor_key(node) or ""), graph.forms.get(node)
        bit_type = (form and form.tag and form.tag.bit_type) or ""
        if info and info.dtype.size == 1 and (info.dtype.is_floating or "float" in bit_type):
            found.append(node)
    return found


def in_scaled_layers(catalog: Catalog) -> list[int]:
    """Return the floats that may be scaled, and the values beside them, where the scale is."""
    graph = catalog.graph
    if not (scaled := maybe_scaled(catalog)):
        return []
    # A state dict has the steps of a path in one key, with dots between them.
    paths = {node: graph.path(node).replace(".", "/") for node in graph.attributes}
    places = {paths[node] for node in scaled}
    places |= {path.rpartition("/")[0] for path in places}
    return [node for node, path in paths.items() if path.rpartition("/")[0] in places]


def _has_parameters(graph: SavedGraph, node: int) -> bool:
    forms = filter(None, map(graph.forms.get, graph.reach([node], {graph.root})))
    return any(form.tag and form.tag.is_parameter for form in forms)


def _is_torch_module(graph: SavedGraph, node: int) -> bool:
    return is_module(graph, node) and _has_parameters(graph, node)


def without_common_root(original: SavedGraph, graph: SavedGraph) -> None:
    """Turn model/dense/kernel into dense/kernel, if all the values come from `model`.

    `graph` is `original` after edits. What those moved out of `model` keeps the name they gave it.
    """
    top, old_top = graph.children[graph.root], original.children[original.root]
    holders = {name: node for name, node in top.items() if graph.has_values[node]}
    unmoved = [name for name, node in holders.items() if old_top.get(name) == node]
    if not graph.dialect.has_objects or len({holders[name] for name in unmoved}) != 1:
        return
    if _is_torch_module(graph, graph.root):
        return
    model = holders[unmoved[0]]
    moved = {name: node for name, node in holders.items() if node != model}
    values = graph.attributes.keys() & graph.origins.keys() & original.origins.keys()
    is_common = values <= set(original.descendants([model]))
    if is_common and model not in graph.attributes and not moved.keys() & graph.children[model]:
        for name, node in moved.items():
            graph.link(model, name, node)
        graph.root = model
        graph.changed()
