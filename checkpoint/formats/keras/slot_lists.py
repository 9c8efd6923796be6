"""The lists in which a Keras optimizer keeps its slots, in a checkpoint of TensorFlow."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from checkpoint.graph.saved.saved_graph import SavedGraph


def listed(graph: SavedGraph, node: int, name: str) -> list[int]:
    """Return the items of the list that is the child `name` of a node, if there is one."""
    child = graph.children[node].get(name)
    return [] if child is None else list(graph.children[child].values())


def owners_of(graph: SavedGraph, optimizer: int, slots: Sequence[int]) -> list[int] | None:
    """Return the variable that each slot of a list belongs to, or None if the file does not say."""
    if len(trained := listed(graph, optimizer, "_trainable_variables")) == len(slots):
        return trained
    # Keras 2 has no such list, but names a slot after its variable, as in Adam/m/dense/kernel.
    by_name = collections.defaultdict(list)
    for node, name in graph.full_names.items():
        by_name[name].append(node)
    found = [by_name[graph.full_names.get(slot, "").split("/", 2)[-1]] for slot in slots]
    is_clear = all(len(each) == 1 and each[0] not in slots for each in found)
    return [each[0] for each in found] if is_clear else None
