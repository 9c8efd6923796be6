"""Making the name "a.b" and the path a/b meet, as a state dict and its module do.

This is an edit of the saved graph. It comes before the match, which then goes by exact names.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

from checkpoint.graph.live.children import Child, Lister
from checkpoint.graph.matching.choice import container_adapter_for
from checkpoint.graph.saved.saved_graph import SavedGraph


def align_root(graph: SavedGraph, owner: Any, root_name: str | None, lister: Lister) -> None:
    """Align the root node with `owner`, and with its child `root_name` if there is one."""
    owner, adapter = lister.classify(owner, "keep")
    assert adapter is not None
    children = lister.children(owner, adapter)
    starts = [[child for child in children if child[0] != root_name]]
    starts += (_children(graph, graph.root, c, lister) for c in children if c[0] == root_name)
    _align(graph, [(graph.root, each) for each in starts], lister)


def align_child(graph: SavedGraph, node: int, child: Child, lister: Lister) -> None:
    """Align what is saved beneath `node` with an object that is being attached there."""
    if graph.children[node]:
        _align(graph, [(node, _children(graph, node, child, lister))], lister)


def _children(graph: SavedGraph, node: int, child: Child, lister: Lister) -> list[Child]:
    _, obj, adapter = child
    return lister.children(obj, container_adapter_for(obj, adapter, graph, node, lister))


class _Place:
    """A saved node, as one live object meets it."""

    def __init__(self, node: int, children: list[Child], above: _Place | None, name: str) -> None:
        self.node, self.children, self.above, self.name = node, children, above, name
        self.is_shared = False  # Another live object has met the node first.

    def unshare(self, graph: SavedGraph) -> None:
        """Give this object a node of its own, so that other names here leave the first alone."""
        shared, place = [], self
        while place.is_shared and place.above:
            shared.append((place, place.above))
            place = place.above
        for place, above in reversed(shared):
            place.node, place.is_shared = graph.add_twin(place.node), False
            graph.link(above.node, place.name, place.node)


def _align(graph: SavedGraph, starts: list[tuple[int, list[Child]]], lister: Lister) -> None:
    """Go down the live and the saved graph together. `starts` has nodes with live children."""
    edges_of, has_dots = graph.children.__getitem__, graph.has_compound_names
    queue = [_Place(node, children, None, "") for node, children in starts]
    met_by: dict[int, set[int]] = collections.defaultdict(set)
    for place in queue:  # It grows as we go.
        names = set(map(itemgetter(0), place.children))
        if not names.issuperset(edges_of(place.node)):
            _regroup(graph, place, names)
            has_dots = has_dots or any("." in name for name in edges_of(place.node))
        edges = edges_of(place.node)
        # Leaves whose names have no dots can be neither split nor joined.
        grandchildren = chain.from_iterable(map(dict.values, map(edges_of, edges.values())))
        for child in place.children if has_dots or any(map(edges_of, grandchildren)) else ():
            inner = edges.get(child[0])
            if inner is None or not edges_of(inner):
                continue
            if id(child[1]) not in (objects := met_by[inner]):
                queue.append(_Place(inner, _children(graph, inner, child, lister), place, child[0]))
                has_state = inner in graph.attributes or inner in graph.slots
                queue[-1].is_shared = bool(objects) and not has_state
                objects.add(id(child[1]))


def _regroup(graph: SavedGraph, place: _Place, live_names: Collection[str]) -> None:
    """Split and join the names of a node's edges to fit those of live children."""
    edges = graph.children[place.node]
    groups = {head for name in live_names if name not in edges for head in _heads(name)}
    spare = [name for name in edges if name not in live_names]
    if not any(name in groups or any(h in live_names for h in _heads(name)) for name in spare):
        return
    place.unshare(graph)
    node, edges = place.node, graph.children[place.node]
    for name in spare:  # It grows as we go.
        if name in live_names or name not in edges:
            continue
        child = edges[name]
        if name in groups and child not in graph.attributes and child != node:
            inside = {f"{name}.{step}": each for step, each in graph.children[child].items()}
            if inside and not inside.keys() & edges.keys():
                del edges[name]
                edges.update(inside)
                spare += inside
        elif head := next((each for each in _heads(name) if each in live_names), None):
            _move_under(graph, node, head, name)
    graph.forget_paths()


def _heads(name: str) -> Iterator[str]:
    """Yield what stands before each dot, shortest first."""
    dot = -1
    while (dot := name.find(".", dot + 1)) >= 0:
        yield name[:dot]


def _move_under(graph: SavedGraph, node: int, head: str, name: str) -> None:
    edges, rest = graph.children[node], name[len(head) + 1 :]
    if head in edges and (edges[head] in graph.attributes or rest in graph.children[edges[head]]):
        return
    has_values = graph.has_values
    if head not in edges:
        edges[head] = graph.add_node()
        has_values.append(False)
    has_values[edges[head]] |= has_values[edges[name]]
    graph.link(edges[head], rest, edges.pop(name))
