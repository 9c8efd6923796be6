"""An optimizer's slots and settings as the state dict that its own `load_state_dict` takes."""

from __future__ import annotations

import itertools
from typing import Any

from checkpoint.graph.saved.saved_graph import SavedGraph

FORM_TYPE = "optimizer"  # In a graph of data, the type of the container that becomes one.
SLOTS, SETTINGS, WHOLE = "slots", "hyperparameters", "hooked_state"  # The names of its children.


def positions(graph: SavedGraph, optimizer: int) -> dict[int, int] | None:
    """Return the number that each variable has in the state dict, or None if that is not known."""
    form, children = graph.forms.get(optimizer), graph.children[optimizer]
    if not (form and form.groups and children.get(SETTINGS) in graph.attributes):
        return None
    numbers = {node: i for i, node in enumerate(itertools.chain(*form.groups))}
    variables = (v for v, _, slot in graph.slots.get(optimizer, ()) if slot in graph.slot_origins)
    return numbers if numbers.keys() >= set(variables) else None


def state_dict(children: dict[str, Any], groups: list[list[int]]) -> Any:
    """The slots among `children` are under their variables' numbers."""
    if WHOLE in children:
        return children[WHOLE]
    settings, slots = children.pop(SETTINGS), children.pop(SLOTS, {})
    numbers = itertools.count()
    return {
        "state": {int(n): slots[n] for n in sorted(slots, key=int)} | settings["state"],
        "param_groups": [
            each | {"params": [next(numbers) for _ in group]}
            for each, group in zip(settings["param_groups"], groups, strict=True)
        ],
        **settings.get("attributes", {}),
        **children,
    }


def unnumbered(graph: SavedGraph) -> list[int]:
    """Return the optimizers that have a state dict, but whose order of variables is not known."""
    has_settings = (n for n in graph.slots if n in graph.origins and SETTINGS in graph.children[n])
    return [node for node in has_settings if positions(graph, node) is None]
