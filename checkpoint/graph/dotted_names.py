"""Making the name "a.b" and the path a/b meet, as a state dict and its module do.

This is an edit of the saved graph. It comes before the match, which then goes by exact names.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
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


def _align(graph: SavedGraph, queue: list[tuple[int, list[Child]]], lister: Lister) -> None:
    """Go down the live and the saved graph together. `queue` has nodes with their live children."""
    edges_of, has_dots = graph.children.__getitem__, graph.has_compound_names
    seen: set[tuple[int, int]] = set()
    for node, children in queue:  # It grows as we go.
        names = {name for name, _, _ in children}
        if not names.issuperset(edges_of(node)):
            _regroup(graph, node, names)
        edges = edges_of(node)
        for child in children:
            inner = edges.get(child[0])
            if inner is None or not (below := edges_of(inner)):
                continue
            # Leaves whose names have no dots can be neither split nor joined.
            may_change = has_dots or any(map(edges_of, below.values()))
            if may_change and (id(child[1]), inner) not in seen:
                seen.add((id(child[1]), inner))
                queue.append((inner, _children(graph, inner, child, lister)))


def _regroup(graph: SavedGraph, node: int, live_names: Collection[str]) -> None:
    """Split and join the names of a node's edges, in place, to fit those of live children."""
    edges = graph.children[node]
    groups = {head for name in live_names if name not in edges for head in _heads(name)}
    changed, queue = False, list(edges)
    for name in queue:
        if name in live_names or name not in edges:
            continue
        child = edges[name]
        if name in groups and child not in graph.attributes and child != node:
            inside = {f"{name}.{step}": each for step, each in graph.children[child].items()}
            if inside and not inside.keys() & edges.keys():
                del edges[name]
                edges.update(inside)
                queue += inside
                changed = True
        elif head := next((each for each in _heads(name) if each in live_names), None):
            changed |= _move_under(graph, node, head, name)
    if changed:
        graph.forget_paths()


def _heads(name: str) -> Iterator[str]:
    """Yield what stands before each dot, shortest first."""
    dot = -1
    while (dot := name.find(".", dot + 1)) >= 0:
        yield name[:dot]


def _move_under(graph: SavedGraph, node: int, head: str, name: str) -> bool:
    edges, rest = graph.children[node], name[len(head) + 1 :]
    if head in edges and (edges[head] in graph.attributes or rest in graph.children[edges[head]]):
        return False
    has_values = graph.has_values
    if head not in edges:
        edges[head] = graph.add_node()
        has_values.append(False)
    has_values[edges[head]] |= has_values[edges[name]]
    graph.link(edges[head], rest, edges.pop(name))
    return True
