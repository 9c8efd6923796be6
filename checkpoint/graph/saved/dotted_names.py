"""Making the name "a.b" and the path a/b meet, as a state dict and its module do."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from checkpoint.graph.saved.saved_graph import SavedGraph


def align(graph: SavedGraph, node: int, live_names: Collection[str]) -> None:
    """Regroup a node's edges, in place, to fit the names of live children."""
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
