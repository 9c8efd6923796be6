"""Finding a live Keras object's values in files that Keras or TensorFlow wrote.

Each kind of file has another structure, so the live variables are paired with saved nodes here, by
the rules of the loader that reads such a file. The matcher then gets one flat list of edges.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from checkpoint.adapters.keras import members
from checkpoint.errors import MismatchError, warn
from checkpoint.formats.keras.layer_notes import LayerNote, class_keys
from checkpoint.formats.keras.slot_lists import listed, owners_of
from checkpoint.graph import keys
from checkpoint.graph.live.negotiation import Adapted
from checkpoint.graph.nodes import SlotReference
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.adapter import Adapter

# What the optimizers of TensorFlow up to 2.10 call their slots, and Keras 3's lists of those.
_OLD_SLOTS = {
    "m": "momentums",
    "v": "velocities",
    "vhat": "velocity_hats",
    "momentum": "momentums",
    "rms": "velocities",
    "mg": "average_gradients",
    "accumulator": "accumulators",
}


class _Listed(Adapter):
    def __init__(self, children: Mapping[str, Any]) -> None:
        self._listed = children

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return self._listed


def is_foreign(graph: SavedGraph, node: int) -> bool:
    return node in graph.keras_notes or (graph.has_objects and not graph.has_forms)


def not_built(layer: Any) -> MismatchError:
    return MismatchError(
        f"the Keras layer {layer.name!r} has no weights yet to restore into. Build the model "
        "first: give it an Input, or call it once"
    )


def translate_layer(layer: Any, graph: SavedGraph, node: int) -> Adapter:
    pairing = _Pairing(graph)
    pairing.add(layer, node)
    pairing.add_trained_variables(getattr(layer, "optimizer", None))
    children, seeds = _flattened(layer)
    _link(graph, node, children, pairing.nodes)
    graph.unstored[node] = seeds
    optimizer = children.get("optimizer")
    if (
        isinstance(optimizer, keras.Optimizer)
        and optimizer.built
        and id(optimizer) in pairing.nodes
    ):
        adapter = translate_optimizer(optimizer, graph, pairing.nodes[id(optimizer)], layer)
        children["optimizer"] = Adapted(optimizer, adapter) if adapter else optimizer
    # Keras 2 saves the running totals of the metrics that `fit` reports. Each epoch resets them.
    reports = [graph.children[node].get(name) for name in ("metrics", "keras_api")]
    totals = graph.reach([each for each in reports if each is not None], {node})
    if totals := (totals & graph.attributes.keys()) - set(pairing.nodes.values()):
        graph.leave_out(totals)
    return _Listed(children)


def _flattened(layer: Any) -> tuple[dict[str, Any], set[str]]:
    """Return the values under a layer by their paths in a walk, and which of them are seeds."""
    found, seeds, seen = {}, set(), set()
    queue = [("", layer)]
    for path, member in queue:
        if id(member) in seen:
            continue
        seen.add(id(member))
        if isinstance(member, keras.random.SeedGenerator):
            seeds.add(f"{path}/state")
            found[f"{path}/state"] = members.SeedGeneratorAdapter().children(member)["state"]
        elif isinstance(member, dict | keras.Layer | keras.Metric):
            inside = member if isinstance(member, dict) else members.members_of(member)
            queue += ((keys.join_path(path, name), each) for name, each in inside.items())
        else:
            found[path] = member
    return found, seeds


def _link(graph: SavedGraph, node: int, live: Mapping[str, Any], nodes: Mapping[int, int]) -> None:
    for path, member in live.items():
        saved = nodes.get(id(member.obj if isinstance(member, Adapted) else member))
        other = graph.children[node].get(path, saved)
        if other is not None and other != saved:  # It stays within reach, to be named as unused.
            graph.link(node, f"{path} (saved)", graph.children[node].pop(path))
        if saved is not None:
            graph.link(node, path, saved)
    graph.forget_paths()


class _Pairing:
    def __init__(self, graph: SavedGraph) -> None:
        self.nodes: dict[int, int] = {}  # By the `id` of a live object.
        self._graph = graph

    def add(self, live: Any, node: int | None) -> None:
        if node is None or id(live) in self.nodes:
            return
        if isinstance(live, dict):
            self._add_container(live, node)
            return
        self.nodes[id(live)] = node
        if not isinstance(live, keras.Layer | keras.Metric):
            return
        edges, note = self._graph.children[node], self._graph.keras_notes.get(node)
        is_empty = isinstance(live, keras.Layer) and not (live.built or live.weights)
        if is_empty and self._graph.has_values[node]:
            raise not_built(live)
        if note and note.is_old_layout:
            self._add_old_layout(live, note)
        elif note:
            self._add_new_layout(live, note)
        elif "_torch_params" in edges:  # Version 0.1 saved a layer on torch as a torch module.
            for variable in live.variables:
                self.add(variable, self._graph.children[edges["_torch_params"]].get(variable.path))
        elif "_all_variables" in edges and "variables" in edges:  # It is from `model.export`.
            self._zip(live, "variables", live.variables, self._items(edges["variables"]))
        elif members.has_layer_list(live):
            self._add_tensorflow_layers(live, edges)
        self._add_attributes(live, node, note)

    def add_trained_variables(self, optimizer: Any) -> None:
        """For the layers in a list or dict, Keras 3 gives TensorFlow no other path than this."""
        if isinstance(optimizer, keras.Optimizer) and id(optimizer) in self.nodes:
            saved = listed(self._graph, self.nodes[id(optimizer)], "_trainable_variables")
            pairs = list(zip(members.trained_variables(optimizer), saved, strict=False))
            agrees = all(self.nodes.get(id(variable), node) == node for variable, node in pairs)
            if agrees and len(saved) == len(members.trained_variables(optimizer)):
                self.nodes |= {id(variable): node for variable, node in pairs}

    def _add_attributes(self, live: Any, node: int, note: LayerNote | None) -> None:
        edges = self._graph.children[node]
        if note:  # These go by their places, and their names are not those of attributes.
            placed = {*note.layers.values(), *(each for _, each in note.weights)}
            edges = {name: each for name, each in edges.items() if each not in placed}
        for name, member in members.attributes_of(live).items():
            spellings = name, name.lstrip("_"), f"_{name}", f"depthwise_{name}"
            self.add(member, next((edges[each] for each in spellings if each in edges), None))
        for variable in members.own_variables(live):
            self.add(variable, edges.get(variable.name))

    def _add_container(self, items: dict[str, Any], node: int) -> None:
        names = list(items)
        if node in self._graph.keras_notes:
            kinds = ("container" if type(x) is dict else type(x).__name__ for x in items.values())
            names = class_keys(list(kinds))
        for name, item in zip(names, items.values(), strict=True):
            self.add(item, self._graph.children[node].get(name))

    def _add_old_layout(self, live: Any, note: LayerNote) -> None:
        weights = live.trainable_weights + live.non_trainable_weights
        if note.layers:
            layers = [each for each in getattr(live, "layers", [live]) if each.weights]
            self._zip(live, "layers with weights", layers, list(note.layers.values()))
            weights = members.own_variables(live) if note.weights else []
        self._zip(live, "weights", weights, [node for _, node in note.weights])

    def _add_new_layout(self, live: Any, note: LayerNote) -> None:
        stored: dict[str, Any] = {}
        if isinstance(live, keras.Layer):
            live.save_own_variables(stored)
        own = members.own_variables(live)
        if stored and all(isinstance(each, keras.Variable) for each in stored.values()):
            own = list(stored.values())
        if len(own) == len(note.weights):
            self._zip(live, "weights", own, [node for _, node in note.weights])
        for variable in own:
            self.add(variable, dict(note.weights).get(variable.name))
        layers = getattr(live, "layers", []) if isinstance(live, keras.Model) else []
        is_in_doubt = (
            note.may_be_of_keras_2 and note.layers and layers and not members.has_layer_list(live)
        )
        if is_in_doubt and list(map(id, _keras_2_layers(live))) != list(map(id, live.layers)):
            warn(
                f"the Keras model {live.name!r} keeps layers in a dict, which Keras 2 saves by the "
                "order of the keys. If that wrote this file, fill the dict in that order"
            )
        layer_keys = class_keys([type(each).__name__ for each in layers])
        for key, layer in zip(layer_keys, layers, strict=True):
            self.add(layer, note.layers.get(key))

    def _add_tensorflow_layers(self, model: Any, edges: dict[str, int]) -> None:
        layers = [each for each in model.layers if each.weights]
        if "_functional" in edges:
            edges = self._graph.children[edges["_functional"]]
        if "_operations" in edges:  # Keras 3.
            saved = [n for n in self._items(edges["_operations"]) if self._graph.has_values[n]]
        else:
            names = (f"layer_with_weights-{number}" for number in itertools.count())
            saved = [edges[name] for name in itertools.takewhile(edges.__contains__, names)]
        if saved:
            self._zip(model, "layers with weights", layers, saved)

    def _items(self, node: int) -> list[int]:
        return list(self._graph.children[node].values())

    def _zip(self, owner: Any, what: str, live: Sequence[Any], saved: Sequence[int]) -> None:
        if len(live) != len(saved):
            raise MismatchError(
                f"the Keras layer {owner.name!r} has {len(live)} {what}, but the checkpoint has "
                f"{len(saved)}, and this kind of file is matched by position"
            )
        for each, node in zip(live, saved, strict=True):
            self.add(each, node)


def translate_optimizer(
    optimizer: Any, graph: SavedGraph, node: int, model: Any = None
) -> Adapter | None:
    """Return None if the file has slots, which the matcher finds beside their variables."""
    edges, note = graph.children[node], graph.keras_notes.get(node)
    if "iter" in edges and not note:
        graph.link(node, "iterations", edges["iter"])
        if node in graph.slots:
            graph.slots[node] = [
                slot._replace(slot_name=_OLD_SLOTS.get(slot.slot_name, slot.slot_name))
                for slot in graph.slots[node]
            ]
        return None
    spare = [edges.get("_current_learning_rate"), edges.get("inner_optimizer") if note else None]
    if copies := graph.reach([each for each in spare if each is not None], {node}):
        graph.leave_out(copies)  # A schedule computes the first, and the list has the second too.
    if (
        not note
        and "_trainable_variables" not in edges
        and _add_named_slots(optimizer, graph, node)
    ):
        return None
    live = list(optimizer.variables)
    named = members.without_underscores(members.attributes_of(optimizer))
    rate = named.get("learning_rate")
    saved = [each for _, each in note.weights] if note else []
    if "_variables" in edges and not note:
        holders = node, edges.get("inner_optimizer", node)
        saved = [n for each in dict.fromkeys(holders) for n in listed(graph, each, "_variables")]
    nodes = {id(rate): edges["_learning_rate"]} if "_learning_rate" in edges else {}
    if note and note.weights and re.search(r"\biter(ations)?$", note.weights[0][0]):
        nodes = _from_keras_2(optimizer, model, _old_slots(optimizer, note.weights))
    elif len(saved) == len(live):
        nodes = dict(zip(map(id, live), saved, strict=True))
    elif len(saved) == len(live) - (rate is not None):  # Keras 2 does not list the learning rate.
        nodes |= zip((id(each) for each in live if each is not rate), saved, strict=True)
        nodes = _from_keras_2(optimizer, model, nodes)
    elif any(each in graph.attributes for each in saved):
        raise MismatchError(
            f"the Keras optimizer {optimizer.name!r} has {len(live)} variables, but the checkpoint "
            f"has {len(saved)}. To start it afresh, exclude it"
        )
    paths = {id(each): name for name, each in named.items()}
    children = {
        paths.get(id(each), f"variables/{number}"): members.as_counter(each)
        for number, each in enumerate(live)
    }
    _link(graph, node, children, nodes)
    graph.unstored[node] = {"learning_rate"}
    return _Listed(children)


def _add_named_slots(optimizer: Any, graph: SavedGraph, node: int) -> bool:
    """Make slots of the lists of a Keras 2 optimizer, whose order is not that of Keras 3."""
    edges, references = graph.children[node], []
    for name in members.slot_lists(optimizer):
        slots = listed(graph, node, name) or listed(graph, node, f"_{name}")
        if not slots or (owners := owners_of(graph, node, slots)) is None:
            return False
        pairs = zip(owners, slots, strict=True)
        references += [
            SlotReference(o, name, slot) for o, slot in pairs if slot in graph.attributes
        ]
    if references:
        graph.slots[node] = references
        for name in "iterations", "learning_rate":
            if f"_{name}" in edges:
                graph.link(node, name, edges[f"_{name}"])
        graph.changed()
    return bool(references)


def _from_keras_2(optimizer: Any, model: Any, nodes: dict[int, int]) -> dict[int, int]:
    """Keras 2 lists a model's own weights after those of its layers, and Keras 3 before."""
    if model is None:
        return nodes
    places = {id(each): i for i, each in enumerate(members.trained_variables(optimizer))}
    order = list(dict.fromkeys(places[id(x)] for x in _keras_2_order(model) if id(x) in places))
    moved = {
        id(slots[theirs]): id(slots[ours])
        for slots in (members.slot_lists(optimizer).values() if len(order) == len(places) else ())
        for theirs, ours in enumerate(order)
    }
    return {moved.get(identity, identity): node for identity, node in nodes.items()}


def _keras_2_order(layer: Any) -> list[Any]:
    own = members.own_variables(layer)
    inner = [x for each in _keras_2_layers(layer) for x in _keras_2_order(each)]
    return inner + own if isinstance(layer, keras.Model) else own + inner


def _keras_2_layers(layer: Any) -> list[Any]:
    layers = list(vars(layer).get("_layers", ()))
    for name in members.attributes_of(layer):
        if isinstance(held := getattr(layer, name), dict):  # Keras 2 goes by the keys' order.
            inside = [
                held[key] for key in sorted(held, key=str) if id(held[key]) in map(id, layers)
            ]
            in_order = iter(inside)
            layers = [next(in_order) if id(x) in map(id, inside) else x for x in layers]
    return layers


def _old_slots(optimizer: Any, weights: list[tuple[str, int]]) -> dict[int, int]:
    """The step count comes first. Each slot's name ends in its kind, as in Adam/dense/kernel/m."""
    nodes = {id(optimizer.variables[0]): weights[0][1]}
    by_kind = collections.defaultdict(list)
    for name, node in weights[1:]:
        by_kind[_OLD_SLOTS.get(name.rpartition("/")[2])].append(node)
    for kind, slots in members.slot_lists(optimizer).items():
        if len(slots) == len(by_kind[kind]):
            nodes |= zip(map(id, slots), by_kind[kind], strict=True)
    return nodes
