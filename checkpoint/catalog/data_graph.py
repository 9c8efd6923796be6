"""Any checkpoint's graph, reshaped so that it describes nothing but nested data."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, Literal

import attrs

from checkpoint.catalog import optimizer_state
from checkpoint.catalog.catalog import Catalog, Value
from checkpoint.errors import OverLimit
from checkpoint.formats.source import TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.rank_keys import Role
from checkpoint.graph.saved.dialect import NESTED_DATA
from checkpoint.graph.saved.name_count import NameCount
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.opening.rank_view import undecided_in
from checkpoint.values import document

_ARRAY, _LIST = Form("tensor", "array"), Form("container", "list")
_PYTHON_SCALARS = ("bool", "int64", "float64", "string")

# What becomes one dict with dotted keys, as a state dict is.
Flatten = Literal["nothing", "modules", "everything"]
_MODULE = Form("container", "dict", "Module")


def data_graph(
    catalog: Catalog,
    unnamed: Iterable[Value],
    flatten: Flatten = "nothing",
    is_for_writing: bool = False,
) -> SavedGraph:
    """Return a graph with no cycle and no slots, whose nodes are containers or single values."""
    old, graph = catalog.graph, SavedGraph(NESTED_DATA)
    graph.root = old.root
    graph.children = [{} for _ in old.children]
    if old.dialect.has_objects:
        _copy_objects(catalog, graph)
        _place_slots(old, graph, as_state_dicts=flatten != "nothing")
    else:
        _copy_names(old, graph)
    for value in unnamed:
        _add_array(graph, graph.root, value.key, value.key)
    try:
        if flatten == "everything":
            _flatten(old, graph, graph.root, set(graph.origins), NameCount(old))
        elif flatten == "modules":
            modules = {node for node in old.origins if is_module(old, node)}
            outermost = [node for node in modules if old.origins[node][0] not in modules]
            names = NameCount(old)
            for node in outermost:
                _flatten(old, graph, node, modules, names)
    except OverLimit as error:
        raise (error.unsavable if is_for_writing else error.in_file)(catalog.source.path) from None
    graph.changed()
    return graph


def slot_steps(graph: SavedGraph, slot: int) -> tuple[int, tuple[str, ...]]:
    """Return a slot's optimizer, and the names under which it is found there as data."""
    variable, optimizer, name = graph.slot_origins[slot]
    return optimizer, ("slots", graph.path(variable).replace("/", "."), name)


def mark_modules(old: SavedGraph, graph: SavedGraph) -> None:
    """Have each module become a record, so that it cannot be taken for a dict."""
    graph.forms |= {
        n: _MODULE for n in old.origins if is_module(old, n) and n not in old.attributes
    }


def is_module(graph: SavedGraph, node: int) -> bool:
    if graph.kind_of(node) != "object" or node in graph.slots:
        return False
    form = graph.forms[node]
    return form.type != "container" and not (form.groups or "parts_of" in form.traits)


def _link(graph: SavedGraph, parent: int, name: str, child: int) -> None:
    while name in graph.children[parent]:
        name += "~"
    graph.link(parent, name, child)


def _add_array(graph: SavedGraph, parent: int, name: str, key: str) -> None:
    node = graph.add_node()
    graph.attributes[node], graph.forms[node] = {keys.VARIABLE_VALUE: key}, _ARRAY
    _link(graph, parent, name, node)


def _copy_names(old: SavedGraph, graph: SavedGraph) -> None:
    """They keep the order that they have in the file."""
    order = {node: position for position, node in enumerate(old.attributes)}
    edges = [(p, n, c) for p in old.origins for n, c in old.children[p].items() if c in order]
    for parent, name, node in sorted(edges, key=lambda edge: order[edge[2]]):
        key = old.attributes[node][keys.VARIABLE_VALUE]
        path = keys.join_path(old.path(parent), name).replace("/", ".")
        _link(graph, graph.root, key if key.replace("/", ".") == path else path, node)
        graph.attributes[node] = old.attributes[node]
        graph.forms[node] = old.forms.get(node, _ARRAY)


def _copy_objects(catalog: Catalog, graph: SavedGraph) -> None:
    old = catalog.graph
    without_cycles, undecided = _without_cycles(old), undecided_in(catalog.source)
    for node in [*old.origins, *old.slot_origins]:
        form, saved = old.forms.get(node), old.attributes.get(node, {})
        graph.children[node] = edges = {
            name: child
            for name, child in old.children[node].items()
            if child in without_cycles or old.origins.get(child) == (node, name)
        }
        if undecided and _add_ranks(catalog, graph, node):
            continue
        is_variable = list(saved) == [keys.VARIABLE_VALUE]
        if document.ATTRIBUTE in saved or (
            is_variable and not any(old.has_values[child] for child in edges.values())
        ):
            graph.attributes[node] = saved
            graph.forms |= _form_of_value(catalog, node, form, saved)
            continue
        for value in catalog.of_node(node):
            _add_array(graph, node, value.suffix or "value", value.key)
        if form and form.kind == "container":
            graph.forms[node] = attrs.evolve(form, attached=[])
        elif form and form.traits:
            graph.forms[node] = Form("container", "dict", traits=form.traits)
    # TensorFlow does not say what is a list.
    for node in old.origins:
        names = graph.children[node].keys()
        is_unknown = node not in graph.forms and graph.has_values[node]
        is_numbered = names and names == set(map(str, range(len(names))))
        if is_unknown and is_numbered and not is_module(old, node):
            graph.forms[node] = _LIST
    graph.changed()


def _add_ranks(catalog: Catalog, graph: SavedGraph, node: int) -> bool:
    """Make a dict by rank of a generator or a position that each rank had its own of."""
    undecided, saved = undecided_in(catalog.source), catalog.graph.attributes.get(node, {})
    values = {v.suffix: undecided[v.key] for v in catalog.of_node(node) if v.key in undecided}
    if not values or any(copies.role is not Role.STATE for copies in values.values()):
        return False
    form = catalog.graph.forms.get(node)
    for rank in sorted({rank for copies in values.values() for rank in copies.keys}):
        own = {name: copies.keys[rank] for name, copies in values.items() if rank in copies.keys}
        _link(graph, node, f"rank {rank}", child := graph.add_node())
        if document.ATTRIBUTE in saved or list(saved) == [keys.VARIABLE_VALUE]:
            graph.attributes[child] = saved | own
            graph.forms |= _form_of_value(catalog, child, form, own)
        else:
            for name, key in own.items():
                _add_array(graph, child, name, key)
    return True


def _form_of_value(
    catalog: Catalog, node: int, form: Form | None, saved: dict[str, str]
) -> dict[int, Form]:
    if form and form.kind == "tensor":
        return {node: form}
    info = catalog.source.find(saved.get(keys.VARIABLE_VALUE, ""))
    return {node: _ARRAY} if form or not (info and is_python_scalar(info)) else {}


def is_python_scalar(info: TensorInfo) -> bool:
    """A Python value is saved as such a tensor, with no form."""
    return not info.shape and info.dtype.name in _PYTHON_SCALARS


def _without_cycles(graph: SavedGraph) -> set[int]:
    """Return the nodes from which no cycle can be reached. Others keep only their first name."""
    parents = collections.defaultdict(list)
    for node, edges in enumerate(graph.children):
        for child in edges.values():
            parents[child].append(node)
    left = [len(edges) for edges in graph.children]
    found = [node for node, count in enumerate(left) if not count]
    for node in found:
        for parent in parents[node]:
            left[parent] -= 1
            found += [] if left[parent] else [parent]
    return set(found)


def _place_slots(old: SavedGraph, graph: SavedGraph, as_state_dicts: bool) -> None:
    numbered = {}
    for node, form in old.forms.items() if as_state_dicts else ():
        if form.groups and (positions := optimizer_state.positions(old, node)) is not None:
            numbered[node] = positions
            graph.forms[node] = Form("container", optimizer_state.FORM_TYPE, groups=form.groups)
    groups: dict[object, int] = {}
    for slot, (variable, optimizer, name) in old.slot_origins.items():
        if optimizer in numbered:
            holder, steps = optimizer, [optimizer_state.SLOTS, str(numbered[optimizer][variable])]
        else:
            holder, (*steps, name) = slot_steps(old, slot)
        for step in steps:
            if (holder, step) not in groups:
                groups[holder, step] = graph.add_node()
                _link(graph, holder, step, groups[holder, step])
            holder = groups[holder, step]
        _link(graph, holder, name, slot)


def _flatten(
    old: SavedGraph, graph: SavedGraph, top: int, merged: set[int], names: NameCount
) -> None:
    if top in graph.attributes:
        return
    stack = list(reversed(graph.children[top].items()))
    metadata: dict[str, dict[str, Any]] = {}
    graph.children[top] = {}
    graph.forms[top] = Form("container", "OrderedDict", metadata=metadata)

    def note_metadata(path: str, node: int) -> None:
        """Modules such as the quantized ones cannot load a state dict without their versions."""
        for inner, entry in old.forms[node].metadata.items() if node in old.forms else ():
            metadata[".".join(filter(None, [path, inner]))] = entry

    note_metadata("", top)
    while stack:
        path, node = stack.pop()
        if node in merged and node not in graph.attributes:
            note_metadata(path, node)
            names.add(path, graph.children[node])
            stack += ((f"{path}.{n}", child) for n, child in reversed(graph.children[node].items()))
        else:
            _link(graph, top, path, node)
            if (form := graph.forms.get(node)) and form.tag and form.tag.is_parameter:
                graph.forms[node] = attrs.evolve(form, type=str(form.tag.detached()))
