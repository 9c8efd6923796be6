"""What live and saved graphs share: numbered nodes, their edges, slots and paths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from checkpoint.graph import keys

Edges = tuple[tuple[str, int], ...]


Attribute = tuple[str, str, str]  # name, full_name, checkpoint_key


class SlotReference(NamedTuple):
    original_variable_node_id: int
    slot_name: str
    slot_variable_node_id: int


def node_paths(
    parents: Sequence[int],
    names: Sequence[str],
    first_slot: int,
    slots: Iterable[tuple[int, Sequence[SlotReference]]],
    escaped: bool,
) -> list[str]:
    paths = [""]
    for parent, name in zip(parents[1:first_slot], names[1:first_slot], strict=True):
        if escaped and ("." in name or "/" in name):
            name = keys.escape(name)
        paths.append(f"{paths[parent]}/{name}" if parent else name)
    for optimizer, references in slots:
        for variable, name, slot in references:
            if slot == len(paths):
                name = keys.escape(name) if escaped else name
                paths.append(keys.slot_path(paths[variable], paths[optimizer], name))
    return paths


def ancestors(edges: Sequence[Iterable[tuple[str, int]]], marked: Iterable[int]) -> list[bool]:
    """Tell for each node whether it is marked or can reach a marked node."""
    reaches = [False] * len(edges)
    for node in marked:
        reaches[node] = True
    parents: dict[int, list[int]] = {}
    found = []
    # Backwards, a breadth-first numbering settles nearly every node on the spot.
    for node in range(len(edges) - 1, -1, -1):
        if not reaches[node]:
            for _, child in edges[node]:
                if reaches[child]:
                    reaches[node] = True
                    found.append(node)
                    break
                parents.setdefault(child, []).append(node)
    for node in found:
        for parent in parents.get(node, ()):
            if not reaches[parent]:
                reaches[parent] = True
                found.append(parent)
    return reaches


def variables_with_slots(slots: Mapping[int, Iterable[SlotReference]]) -> set[int]:
    return {variable for references in slots.values() for variable, _, _ in references}
