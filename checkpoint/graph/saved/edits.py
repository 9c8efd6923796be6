"""Renaming and selecting parts of a graph. Slots refer to nodes, so they follow by themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from checkpoint.errors import MismatchError, UsageError
from checkpoint.graph import keys
from checkpoint.graph.saved.patterns import Found, Pattern
from checkpoint.graph.saved.saved_graph import SavedGraph

Patterns = str | Iterable[str] | None


def selection(include: Patterns, exclude: Patterns) -> tuple[list[Pattern], list[Pattern]]:
    included, excluded = (
        [Pattern(text) for text in ([given] if isinstance(given, str) else given or ())]
        for given in (include, exclude)
    )
    if include is not None and not included:
        raise UsageError("include is empty, which would select nothing; None selects everything")
    return included, excluded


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
            target = tuple(pattern.fill(template, found.path))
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
    for target in sorted(moves, key=len):
        node = moves[target].node
        if target:
            graph.link(graph.make_path(target[:-1]), target[-1], node)
        else:  # What else the root had, such as an optimizer, stays beside the subtree's children.
            for name, child in graph.children[graph.root].items():
                if name not in graph.children[node] and child != graph.root:
                    graph.link(node, name, child)
            graph.root = node
    graph.changed()


def check_matched(
    include: Sequence[Pattern], exclude: Sequence[Pattern], matched: set[str], *graphs: SavedGraph
) -> None:
    for what, patterns in ("include", include), ("exclude", exclude):
        for pattern in patterns:
            if pattern.text not in matched:
                raise pattern.no_match(what, *graphs)


def left_out(
    graph: SavedGraph, include: Sequence[Pattern], exclude: Sequence[Pattern], matched: set[str]
) -> set[int]:
    """Return the nodes that the patterns leave out. Those that match something join `matched`."""

    def find(patterns: Sequence[Pattern]) -> list[Found]:
        by_pattern = {pattern.text: pattern.find(graph) for pattern in patterns}
        matched.update(text for text, found in by_pattern.items() if found)
        return [each for found in by_pattern.values() for each in found]

    remaining = not_excluded(graph, find(exclude))
    kept = remaining
    if include:
        found = find(include)
        # A child's reference back to its parent must not bring in the parent.
        above = {at.node for each in found for at in each.trail()} - {each.node for each in found}
        kept = remaining & _reach(graph, [each.node for each in found], above, set())
    slots = {
        slot
        for optimizer, references in graph.slots.items()
        for variable, _, slot in references
        if optimizer in kept and variable in remaining
    }
    return graph.reachable() - kept - slots


def not_excluded(graph: SavedGraph, excluded: Sequence[Found]) -> set[int]:
    """Return the nodes that remain without the edges `excluded`.

    An object goes under all its names. A value stays while an object that holds it by name does;
    a list of variables, as an optimizer or a Keras model keeps, only refers to it.
    """
    if any(found.parent is None for found in excluded):
        return set()
    objects = {found.node for found in excluded if found.node not in graph.attributes}
    edges = {(found.parent.node, found.name) for found in excluded if found.parent}
    reached = _reach(graph, [graph.root], objects - {graph.root}, edges)
    owned, still_owned = set(), set()
    for parent in graph.origins if excluded else ():
        for name, child in graph.children[parent].items():
            if child in graph.attributes and not name.isdigit():
                owned.add(child)
                if parent in reached and (parent, name) not in edges:
                    still_owned.add(child)
    return reached - (owned - still_owned)


def _reach(
    graph: SavedGraph, starts: list[int], barred: set[int], cut: set[tuple[int, str]]
) -> set[int]:
    reached = set(starts)
    queue = list(reached)
    for node in queue:
        for name, child in graph.children[node].items():
            if child not in reached and child not in barred and (node, name) not in cut:
                reached.add(child)
                queue.append(child)
    return reached


def drop(graph: SavedGraph, excluded: Sequence[Found]) -> None:
    """Remove what `not_excluded` does not keep, and the slots that go with it."""
    gone = graph.origins.keys() - not_excluded(graph, excluded)
    for found in excluded:
        if found.parent is not None:
            graph.children[found.parent.node].pop(found.name, None)
    graph.remove(gone)
