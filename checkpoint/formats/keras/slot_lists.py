"""The lists in which a Keras optimizer keeps its slots, in a checkpoint of TensorFlow."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from checkpoint.graph.saved.saved_node import SavedNode


def listed(holder: SavedNode, name: str) -> list[SavedNode]:
    """Return the items of the list that is the child `name` of a node, if there is one."""
    child = holder.children.get(name)
    return [] if child is None else list(child.children.values())


def owners_of(optimizer: SavedNode, slots: Sequence[SavedNode]) -> list[SavedNode] | None:
    """Return the variable that each slot of a list belongs to, or None if the file does not say."""
    if len(trained := listed(optimizer, "_trainable_variables")) == len(slots):
        return trained
    # Keras 2 has no such list, but names a slot after its variable, as in Adam/m/dense/kernel.
    by_name = collections.defaultdict(list)
    for node in optimizer.root.descendants():
        if node.is_tensor:
            by_name[node.variable_name].append(node)
    found = [by_name[slot.variable_name.split("/", 2)[-1]] for slot in slots]
    is_clear = all(len(each) == 1 and each[0] not in slots for each in found)
    return [each[0] for each in found] if is_clear else None
