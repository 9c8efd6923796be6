"""Finding a live Keras optimizer's values in files that Keras or TensorFlow wrote."""

from __future__ import annotations

import collections
import re
from typing import Any

import keras

from checkpoint.adapters.keras import members, own_variables
from checkpoint.adapters.keras.foreign import (
    Listed,
    by_path,
    keras_2_layers,
    tensors_under,
    weights_of,
)
from checkpoint.errors import MismatchError
from checkpoint.formats.keras.slot_lists import listed, owners_of
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapted, Adapter, Translation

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
_SETTINGS = ("iterations", "learning_rate")


def translate_optimizer(
    optimizer: Any, saved: SavedNode, by_slots: Adapter, model: Any
) -> Translation:
    """`by_slots` is the adapter to use if the file says which variable each slot belongs to."""
    edges, note = saved.children, saved.annotation
    if "iter" in edges and not note:
        slots = [(v, _OLD_SLOTS.get(name, name), slot) for v, name, slot in saved.slots]
        return Translation(by_slots, {"iterations": edges["iter"]}, slots)
    # A schedule computes the first, and the list of weights has the second too.
    copies = tensors_under(saved, "_current_learning_rate", *["inner_optimizer"] * bool(note))
    if not (note or "_trainable_variables" in edges) and (slots := _named_slots(optimizer, saved)):
        own = {name: edges[f"_{name}"] for name in _SETTINGS if f"_{name}" in edges}
        return Translation(by_slots, own, slots, copies)
    named = members.without_underscores(members.attributes_of(optimizer))
    paths = {id(each): name for name, each in named.items()}
    children = {
        paths.get(id(each), f"variables/{number}"): members.as_counter(each)
        for number, each in enumerate(optimizer.variables)
    }
    if note and note.store is not None and own_variables.has_custom_methods(optimizer):
        store = saved.at(note.store)
        loader = own_variables.FromKerasFile(optimizer, children, store, ())
        part = {own_variables.NAME: Adapted(own_variables.Part(optimizer), loader)}
        return Translation(Listed(part), {own_variables.NAME: store}, None, copies)
    nodes = _by_position(optimizer, saved, model, named.get("learning_rate"), copies)
    return Translation(Listed(children), by_path(children, nodes), None, copies, {"learning_rate"})


def _by_position(
    optimizer: Any, saved: SavedNode, model: Any, rate: Any, copies: set[SavedNode]
) -> dict[int, SavedNode]:
    """Return the saved node of each of an optimizer's variables, by its `id`."""
    edges, weights, live = saved.children, weights_of(saved), list(optimizer.variables)
    stored = [each for _, each in weights]
    if "_variables" in edges and not saved.annotation:
        holders = dict.fromkeys([saved, edges.get("inner_optimizer", saved)])
        stored = [each for holder in holders for each in listed(holder, "_variables")]
    nodes = {id(rate): edges["_learning_rate"]} if "_learning_rate" in edges else {}
    if weights and re.search(r"\biter(ations)?$", weights[0][0]):
        nodes = _from_keras_2(optimizer, model, _old_slots(optimizer, weights))
    elif len(stored) == len(live):
        nodes = dict(zip(map(id, live), stored, strict=True))
    elif len(stored) == len(live) - (rate is not None):  # Keras 2 does not list the learning rate.
        nodes |= zip((id(each) for each in live if each is not rate), stored, strict=True)
        nodes = _from_keras_2(optimizer, model, nodes)
    elif any(each.is_tensor and each not in copies for each in stored):
        raise MismatchError(
            f"the Keras optimizer {optimizer.name!r} has {len(live)} variables, but the checkpoint "
            f"has {len(stored)}. To start it afresh, exclude it"
        )
    return nodes


def _named_slots(optimizer: Any, saved: SavedNode) -> list[tuple[SavedNode, str, SavedNode]]:
    """Make slots of the lists of a Keras 2 optimizer, whose order is not that of Keras 3."""
    found = []
    for name in members.slot_lists(optimizer):
        slots = listed(saved, name) or listed(saved, f"_{name}")
        if not slots or (owners := owners_of(saved, slots)) is None:
            return []
        found += [(v, name, slot) for v, slot in zip(owners, slots, strict=True) if slot.is_tensor]
    return found


def _from_keras_2(optimizer: Any, model: Any, nodes: dict[int, SavedNode]) -> dict[int, SavedNode]:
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
    inner = [x for each in keras_2_layers(layer) for x in _keras_2_order(each)]
    return inner + own if isinstance(layer, keras.Model) else own + inner


def _old_slots(optimizer: Any, weights: list[tuple[str, SavedNode]]) -> dict[int, SavedNode]:
    """The step count comes first. Each slot's name ends in its kind, as in Adam/dense/kernel/m."""
    nodes = {id(optimizer.variables[0]): weights[0][1]}
    by_kind = collections.defaultdict(list)
    for name, node in weights[1:]:
        by_kind[_OLD_SLOTS.get(name.rpartition("/")[2])].append(node)
    for kind, slots in members.slot_lists(optimizer).items():
        if len(slots) == len(by_kind[kind]):
            nodes |= zip(map(id, slots), by_kind[kind], strict=True)
    return nodes
