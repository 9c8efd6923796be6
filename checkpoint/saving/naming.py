"""The keys under which a catalog's tensors are written: as objects, or by their paths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from checkpoint.catalog.catalog import Catalog, Value
from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.nodes import SlotReference, node_paths
from checkpoint.graph.saved.graph_proto import Description, fill_object_graph_proto
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.ties import first_names_of_ties
from checkpoint.support.phrases import bullets
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array, Lazy

Named = dict[str, Array | Lazy]


def checked(catalog: Catalog, key: str) -> Array | Lazy:
    catalog.source.check_readable(key, None)
    return catalog.source.lazy(key)


def spelled(path: str, separator: str) -> str:
    return path.replace(keys.OPTIMIZER_SLOT, "/").replace("/", separator) or "value"


def paths_of(catalog: Catalog) -> Iterator[tuple[Value, str]]:
    tied = first_names_of_ties(catalog.graph)
    for value in catalog.values():
        yield value, (value.node in tied and tied[value.node]) or catalog.path(value)


def as_names(original: Catalog, result: Catalog, separator: str) -> tuple[Named, dict[str, Tag]]:
    """Name each tensor by its path. A name-based key that did not move keeps its spelling."""
    old_keys = {} if original.graph.dialect.has_objects else original.by_path()
    named: Named = {}
    clashes, tags = [], {}
    for value, path in paths_of(result):
        name = old_keys.get(path) or spelled(path, separator)
        clashes += [name] if name in named else []
        named[name] = checked(result, value.key)
        form = None if value.node is None else result.graph.forms.get(value.node)
        if form and form.tag:
            tags[name] = form.tag
    if clashes:
        raise UnsavableError(bullets("several tensors would get each of these names:", clashes))
    return named, tags


def as_objects(original: Catalog, result: Catalog) -> Named:
    """Number and name the nodes as a save of such objects would."""
    graph, proto = result.graph, original.source.graph_proto()
    nodes = [*graph.origins, *graph.slot_origins]
    number = {node: i for i, node in enumerate(nodes)}
    slots = {
        number[optimizer]: [
            SlotReference(number[v], name, number[s])
            for v, name, s in each
            if v in number and s in number
        ]
        for optimizer, each in graph.slots.items()
        if optimizer in number
    }
    parents, names = zip(
        *((number.get(p, -1), name) for p, name in graph.origins.values()), strict=True
    )
    paths = node_paths(parents, names, len(graph.origins), slots.items(), escaped=True)
    children = [
        tuple((name, number[c]) for name, c in graph.children[n].items() if c in number)
        for n in nodes
    ]
    savers = {number[node]: saver for node, saver in graph.savers.items() if node in number}
    forms = {
        number[node]: _renumbered(form, number, original.graph, graph).text()
        for node, form in graph.forms.items()
        if node in number
    }
    slots = {node: each for node, each in slots.items() if each}
    description = Description(
        children, {}, slots, savers, forms if forms or graph.dialect.has_forms else None
    )
    named: Named = {}
    for node in (node for node in nodes if node in graph.attributes):
        base = paths[number[node]] + keys.ATTRIBUTES
        for value in result.of_node(node):
            named[base + value.suffix] = checked(result, value.key)
        known = proto.nodes[node].attributes if proto and node < len(proto.nodes) else ()
        full_name = next((each.full_name for each in known), graph.path(node))
        description.attributes[number[node]] = tuple(
            (
                name,
                full_name,
                base + (name if name == keys.VARIABLE_VALUE else key.partition(keys.ATTRIBUTES)[2]),
            )
            for name, key in graph.attributes[node].items()
        )
    serialized = np.array(fill_object_graph_proto(description).SerializeToString(), object)
    return named | {keys.GRAPH_KEY: serialized}


def _renumbered(form: Form, number: Mapping[int, int], old: SavedGraph, new: SavedGraph) -> Form:
    """An optimizer's order of variables holds for a model that lacks or renames some of them."""
    if not form.groups:
        return form
    kept = [
        node for group in form.groups for node in group if node in old.origins and node in number
    ]
    owners = {
        old.path(node): node for group in form.groups for node in group if node in old.origins
    }
    # If one has taken another's place, the new model's optimizer lists them in an unknown order.
    if any(owners.get(new.path(node), node) != node for node in kept):
        return attrs.evolve(form, groups=[])
    groups = [
        [number.get(node, -1) for node in group if node in number or node not in old.origins]
        for group in form.groups
    ]
    return attrs.evolve(form, groups=groups)
