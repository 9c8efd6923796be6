"""Matching the data that is state only because it has changed, which one side often lacks.

A fresh object does not list its counter, and a save from before the first step has none.
"""

from __future__ import annotations

import collections
import functools
import types
from typing import Any

from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Child, Handed, Lister
from checkpoint.graph.live.contents import CONTAINERS, is_number
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.nodes import variables_with_slots
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.adapter import Kind
from checkpoint.values import document
from trackable.first_values import FirstValues, Mark, items_of
from trackable.watchers import unwrap

_NO_PLACE = object()


def takers(
    graph: SavedGraph, parent: Pair, edges: dict[str, int], lister: Lister
) -> dict[str, Child]:
    """Return by name the live children, listed or not, that take such saved data."""
    adapter, found = parent.adapter, dict[str, Child]()
    if not (adapter.is_trackable or adapter.is_container):
        return {}
    if adapter.keeps_plain_values:  # All its items are listed, but for `()`, which is no node.
        items = adapter.children(parent.obj).items() if graph.dialect.has_forms else ()
        empty = (str(key) for key, item in items if type(item) is tuple and not item)
        return {name: (name, None, builtin.PLAIN_VALUE) for name in empty if name in edges}
    # Another library's file cannot say what had changed, but a number that it has is meant.
    is_foreign = graph.dialect.is_foreign
    if not is_foreign and graph.changed_data.isdisjoint(edges.values()):
        return {}
    held = {str(name): unwrap(value) for name, value in adapter.children(parent.obj).items()}
    for name, node in edges.items():
        if is_foreign and is_number(held.get(name)) and node in graph.attributes:
            found[name] = name, held[name], builtin.PLAIN_VALUE
        elif node in graph.changed_data and not _must_wait(graph, node, edges, held, lister):
            value = held[name] if name in held else _unlisted(parent, name)
            if child := _taker(graph, node, name, value, lister):
                found[name] = child
    return found


def _must_wait(
    graph: SavedGraph, node: int, edges: dict[str, int], held: dict[str, Any], lister: Lister
) -> bool:
    """Tell whether the holder must make these tensors itself, for their slots or to be built."""
    if node not in graph.waiting_data:
        return False
    variables = variables_with_slots(graph.slots)
    return not variables.isdisjoint(graph.descendants([node])) or _lacks(graph, edges, held, lister)


def _lacks(graph: SavedGraph, edges: dict[str, int], held: dict[str, Any], lister: Lister) -> bool:
    """Tell whether an object that was saved among `edges`, or in a container there, is not live."""
    attached = graph.children[graph.root].keys() - graph.own_edges(graph.root).keys()
    queue, seen = [(edges, held)], set[int]()
    for saved, live in queue:
        for name, node in saved.items():
            if node in graph.changed_data or node in seen or not graph.has_values[node]:
                continue
            seen.add(node)
            value = unwrap(live.get(name))
            if isinstance(value, CONTAINERS):
                queue.append(
                    (graph.children[node], {str(k): v for k, v in items_of(value).items()})
                )
            elif node != graph.root and name not in attached and not lister.has_tensors(value):
                return True
    return False


def _unlisted(parent: Pair, name: str) -> Any:
    """Return None if the holder can be given a new child of this name."""
    obj = parent.obj
    if not parent.adapter.is_trackable:
        return None if isinstance(obj, dict) and not name.lstrip("-").isdecimal() else _NO_PLACE
    if name in vars(obj) or obj._hands_over(name):  # It is untracked, or waits to be handed over.
        return _NO_PLACE
    inherited = getattr(type(obj), name, None)
    is_stored = isinstance(inherited, functools.cached_property | types.MemberDescriptorType)
    return None if is_stored or not hasattr(inherited, "__get__") else _NO_PLACE


def _taker(graph: SavedGraph, node: int, name: str, value: Any, lister: Lister) -> Child | None:
    if value is _NO_PLACE or type(value) is Handed or not lister.is_data(value):
        return None
    is_container = isinstance(value, CONTAINERS)
    if document.ATTRIBUTE in graph.attributes.get(node, ()):
        return name, value, builtin.plain_adapter(value) if is_container else builtin.PLAIN_VALUE
    has_tensors = lister.has_tensors(value)
    if node in graph.attributes:  # A live tensor is filled as any other is.
        return None if has_tensors and not is_container else (name, None, builtin.PLAIN_VALUE)
    if is_container and has_tensors:
        by_item = builtin.container_adapter(value, "keep")
        if graph.children[node].keys() == set(map(str, by_item.children(value))):
            return name, value, by_item  # Its tensors stay where they are.
    if isinstance(value, list | dict | collections.deque):
        return name, value, builtin.PLAIN_CONTAINER
    return name, None, builtin.PLAIN_VALUE


def going_back(
    graph: SavedGraph, parent: Pair, edges: dict[str, int], children: list[Child], lister: Lister
) -> dict[str, Any]:
    """Return the first value of each changed child that the save is from before."""
    changed, form = lister.changed.get(id(parent.obj)), graph.forms.get(parent.node)
    found: dict[str, Any] = {}
    if form and form.empty_tuples:  # Those were saved without a node too.
        found = {n: () for n, _, each in children if n in form.empty_tuples and each.is_plain}
    if not changed or not graph.dialect.may_have_save_counter:
        return found
    for name, value, adapter in children:
        first, node = changed.get(name, Mark.UNKNOWN), edges.get(name)
        if first is Mark.UNKNOWN or first is Mark.OTHER or isinstance(first, FirstValues):
            continue
        if node is None:
            # Without a sign of the attribute in the save, its tensors may just have another name.
            can_go = first is not Mark.ABSENT or not isinstance(parent.obj, list | tuple)
            was_there = first is not None and first is not Mark.ABSENT
            is_earlier = can_go and (was_there or not lister.has_tensors(value))
        else:
            is_empty = not (graph.has_values[node] or node in graph.changed_data)
            is_earlier = is_empty and adapter.value_kind is not Kind.TENSOR
        if is_earlier:
            found[name] = first
    return found
