"""Renaming and dropping parts of a graph. Slots refer to nodes, so they follow by themselves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from checkpoint.errors import MismatchError, UsageError
from checkpoint.graph import keys
from checkpoint.graph.saved.patterns import Found, Pattern
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.selection import not_excluded


def rename(graph: SavedGraph, rules: Mapping[str, str]) -> None:
    """Move what each pattern matches to a new path. All are looked up before any is moved."""
    if not isinstance(rules, Mapping):
        raise UsageError(f"rename: expected a dict from saved to new paths, found {rules!r}")
    moves: dict[tuple[str, ...], Found] = {}
    for text, template in rules.items():
        pattern = Pattern(text)
        if not (matches := pattern.find(graph)):
            raise pattern.no_match("rename", graph)
        for found in matches:
            target = tuple(pattern.fill(template, found))
            if moves.setdefault(target, found).node != found.node:
                raise MismatchError(
                    f"rename would move both {moves[target].path!r} and {found.path!r} "
                    f"to {'/'.join(target)!r}"
                )
    old_root = graph.root
    for found in moves.values():
        if found.parent is not None:
            graph.children[found.parent.node].pop(found.name, None)
    if any(found.parent is None for found in moves.values()):
        graph.root = graph.add_node()
        if keys.SAVE_COUNTER in graph.children[old_root]:
            graph.link(
                graph.root, keys.SAVE_COUNTER, graph.children[old_root].pop(keys.SAVE_COUNTER)
            )
    displaced: dict[int, int] = {}
    for target in sorted(moves, key=len):
        node = moves[target].node
        if target:
            put(graph, target, node, displaced)
        else:  # What else the root had, such as an optimizer, stays beside the subtree's children.
            for name, child in graph.children[graph.root].items():
                if name not in graph.children[node] and child != graph.root:
                    graph.link(node, name, child)
            graph.root = node
    redirect_lists(graph, displaced)


def put(graph: SavedGraph, path: Sequence[str], node: int, displaced: dict[int, int]) -> None:
    """Make `path` lead to `node`. If a value was there, note in `displaced` what replaces it."""
    parent = graph.make_path(path[:-1])
    old = graph.children[parent].get(path[-1], node)
    if old != node and old in graph.attributes and not path[-1].isdigit():
        displaced[old] = node
    graph.link(parent, path[-1], node)


def redirect_lists(graph: SavedGraph, displaced: Mapping[int, int]) -> None:
    """Have lists refer to the new values, unless an object still holds the old one by name.

    An optimizer lists its model's weights, and the old value would win when the file is restored.
    """
    graph.changed()
    if displaced:
        edges = [(p, *edge) for p in graph.origins for edge in graph.children[p].items()]
        held = {child for _, name, child in edges if not name.isdigit()}
        for parent, name, child in edges:
            if child in displaced and child not in held:
                graph.link(parent, name, displaced[child])
        graph.changed()


def drop(graph: SavedGraph, excluded: Sequence[Found]) -> None:
    """Remove what `not_excluded` does not keep, and the slots that go with it."""
    gone = graph.origins.keys() - not_excluded(graph, excluded)
    for found in excluded:
        if found.parent is not None:
            graph.children[found.parent.node].pop(found.name, None)
    graph.remove(gone)
