"""Which of a tied weight's names it is known by."""

from __future__ import annotations

import collections

from checkpoint.graph.saved.patterns import Found
from checkpoint.graph.saved.saved_graph import SavedGraph


def first_names_of_ties(graph: SavedGraph) -> dict[int, str]:
    """Return the path of each tied weight that comes first in a `state_dict`.

    A model's folder has that name, and a model that is loaded from another is left without it.
    """
    names = collections.defaultdict(list)
    for parent in graph.origins:
        for name, child in graph.children[parent].items():
            if child in graph.attributes:
                names[child].append(name)
    tied = {n for n, each in names.items() if len(each) > 1 and {*each} <= {"weight", "bias"}}
    paths: dict[int, Found] = {}
    stack = [Found(None, "", graph.root)] if tied else []
    while stack:
        at = stack.pop()
        if paths.setdefault(at.node, at) is at:
            stack += (Found(at, *edge) for edge in reversed(graph.children[at.node].items()))
    return {node: paths[node].path for node in tied}
