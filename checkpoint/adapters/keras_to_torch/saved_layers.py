"""The layers in a checkpoint of Keras 2 or 3, with the same names for weights in each format."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from checkpoint.formats.keras.layer_notes import LayerNote
from checkpoint.graph import keys
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.tensor.regions import Shape
from checkpoint.values.document import MAX_DEPTH

# The edges that lead to no layer, or to layers that another edge has under a better name.
_DETOURS = re.compile(
    "optimizer|metrics|keras_api|signatures|_layers|((non_)?trainable_|_all_)?variables"
)
_ATTENTION_PARTS = ["query", "key", "value", "output"]
_ATTENTION_PART = re.compile("_?(?:attention_)?(query|key|value|output)(?:_dense)?")
_NORM_WEIGHTS = ["gamma", "beta", "moving_mean", "moving_variance"]


class Weight(NamedTuple):
    node: int
    shape: Shape


@attrs.frozen(eq=False)
class SavedLayer:
    path: str
    name: str  # Empty if the file does not say.
    config: Mapping[str, Any]
    # By names such as "kernel", "backward/bias" and "query/kernel", in the order Keras trains them.
    weights: Mapping[str, Weight]
    kind: str = ""  # Layers of one kind are in the model's order even in a file that has no other.

    @property
    def settings(self) -> Mapping[str, Any]:
        return settings_of(self.config)

    @property
    def trained(self) -> list[Weight]:
        return [weight for name, weight in self.weights.items() if not name.startswith("moving_")]


def settings_of(config: Any) -> Mapping[str, Any]:
    settings = config.get("config") if isinstance(config, Mapping) else None
    return settings if isinstance(settings, Mapping) else {}


def is_optimizer(graph: SavedGraph, node: int) -> bool:
    return node in graph.slots or not graph.children[node].keys().isdisjoint(
        ["_iterations", "iter"]
    )


def find_layers(graph: SavedGraph, shape_of: Callable[[int], Shape]) -> list[SavedLayer]:
    holders: dict[tuple[str, ...], dict[str, Weight]] = {}
    objects = {}
    for path, node in _depth_first(graph):
        if keys.VARIABLE_VALUE not in graph.attributes.get(node, ()):
            objects[path] = node
        elif path:
            holders.setdefault(path[:-1], {})[path[-1].lstrip("_")] = Weight(node, shape_of(node))
    configs = configs_by_name(graph)
    places = {n: key for note in graph.annotations.values() for key, n in note.layers.items()}
    layers: dict[tuple[str, ...], dict[str, dict[str, Weight]]] = {}
    for holder, weights in holders.items():
        path, part = _split(holder, weights)
        layers.setdefault(path, {})[part] = weights
    found = []
    for path, parts in layers.items():
        node = objects.get(path, -1)
        note, first = graph.annotations.get(node, LayerNote()), next(iter(parts.values()))
        name = (
            note.name
            or _name_in(first, graph.variable_names)
            or "".join(path[-1:] if graph.annotations else ())
        )
        config = note.config or configs.get(name, {})
        weights = {
            keys.join_path(part, role): weight
            for part in sorted(parts, key=["", "backward", *_ATTENTION_PARTS].index)
            for role, weight in _with_names(parts[part], settings_of(config)).items()
        }
        kind = re.sub("_[0-9]+$", "", places.get(node, ""))
        found.append(
            SavedLayer("/".join(path), name, config, weights, kind and f"{path[:-1]}{kind}")
        )
    return found


def _depth_first(graph: SavedGraph) -> Iterator[tuple[tuple[str, ...], int]]:
    seen = {node for note in graph.annotations.values() for node in note.adapted.values()}
    stack: list[tuple[tuple[str, ...], int]] = [((), graph.root)]
    while stack:
        path, node = stack.pop()
        if node in seen or is_optimizer(graph, node) or len(path) > MAX_DEPTH:
            continue
        seen.add(node)
        yield path, node
        edges = {} if node in graph.attributes else graph.children[node]
        if "_all_variables" in edges and "variables" in edges:  # `model.export` keeps no layers.
            listed = graph.children[edges["variables"]].values()
            stack += reversed(
                [((*path, *graph.variable_names.get(n, "").split("/")), n) for n in listed]
            )
        else:
            named = [((*path, n), c) for n, c in edges.items() if not _DETOURS.fullmatch(n)]
            stack += reversed(named)


def _split(holder: Sequence[str], weights: Mapping[str, Weight]) -> tuple[tuple[str, ...], str]:
    """Return the path of the layer that users see, and which part of it `holder` is."""
    path, part = list(holder), ""
    attention = _ATTENTION_PART.fullmatch(path[-1]) if path else None
    if attention and len(next(iter(weights.values())).shape) == 3:
        path, part = path[:-1], attention[1]
    elif "recurrent_kernel" in weights:
        if path and re.fullmatch("(.*_)?cell(_[0-9]+)?", path[-1]):
            path.pop()
        if len(path) > 1 and path[-1].startswith(("forward_", "backward_")):
            part = "backward" if path.pop().startswith("backward_") else ""
    elif len(path) > 1 and path[-1] == "layer":  # It is inside `TimeDistributed`.
        path.pop()
    return tuple(path), part


def _name_in(weights: Mapping[str, Weight], variable_names: Mapping[int, str]) -> str:
    steps = variable_names.get(next(iter(weights.values())).node, "").split("/")
    return "".join(_split(steps[:-1], weights)[0][-1:])


def _with_names(weights: dict[str, Weight], settings: Mapping[str, Any]) -> dict[str, Weight]:
    """Name the weights that a file only numbers, where their shapes leave no doubt."""
    ranks = [len(weight.shape) for weight in weights.values()]
    names: list[str] = []
    if all(name.isdigit() for name in weights) and set(ranks) == {1}:
        left_out = {"gamma": "scale", "beta": "center"}
        names = [name for name in _NORM_WEIGHTS if settings.get(left_out.get(name, ""), True)]
        names = names if len(names) - len(ranks) in (0, 2) else []
    elif all(name.isdigit() for name in weights) and ranks[0] > 1 and ranks[1:] in ([], [1]):
        names = ["kernel", "bias"]
    return dict(zip(names, weights.values(), strict=False)) if names else weights


def configs_by_name(graph: SavedGraph) -> dict[str, Mapping[str, Any]]:
    """In the older layout, the layers of a nested model have no notes of their own."""
    configs: list[Any] = [note.config for note in graph.annotations.values()]
    for config in configs:
        inside = settings_of(config).get("layers")
        configs += inside if isinstance(inside, list) else []
    return {str(settings_of(each).get("name")): each for each in configs if settings_of(each)}


def is_in_order(graph: SavedGraph, layers: Sequence[SavedLayer]) -> bool:
    """Without a configuration, the newer layout lists layers by the names of their classes."""
    notes = graph.annotations.values()
    return not notes or any(n.is_old_layout for n in notes) or all(x.config for x in layers)
