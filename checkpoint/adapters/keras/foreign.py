"""Finding a live Keras object's values in files that Keras or TensorFlow wrote.

Each kind of file has another structure, so the live variables are paired with saved nodes here, by
the rules of the loader that reads such a file. The matcher then gets one flat `Translation`.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras

from checkpoint.adapters.keras import assets, members, own_variables
from checkpoint.errors import MismatchError
from checkpoint.formats.keras.layer_notes import LayerNote, class_keys
from checkpoint.formats.keras.slot_lists import listed, owners_of
from checkpoint.graph import keys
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


class Listed(Adapter):
    def __init__(self, children: Mapping[str, Any]) -> None:
        self._listed = children

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return self._listed


def is_foreign(saved: SavedNode) -> bool:
    return isinstance(saved.annotation, LayerNote) or saved.is_untyped


def not_built(layer: Any) -> MismatchError:
    return MismatchError(
        f"the Keras layer {layer.name!r} has no weights yet to restore into. Build the model "
        "first: give it an Input, or call it once"
    )


def translate_layer(layer: Any, saved: SavedNode, optimizer_adapter: Adapter) -> Translation:
    pairing, optimizer = _Pairing(), getattr(layer, "optimizer", None)
    pairing.add(layer, saved)
    pairing.add_trained_variables(optimizer)
    children, optional, nodes = _flattened(layer, pairing)
    if isinstance(children.get("optimizer"), keras.Optimizer) and children["optimizer"].built:
        children["optimizer"] = Adapted(children["optimizer"], optimizer_adapter)
    # Keras 2 saves the running totals of the metrics that `fit` reports. Each epoch resets them.
    totals = _tensors_under(saved, "metrics", "keras_api") - set(pairing.nodes.values())
    return Translation(Listed(children), nodes, ignored=totals | pairing.spare, optional=optional)


def _tensors_under(saved: SavedNode, *names: str) -> set[SavedNode]:
    tops = (child for name, child in saved.children.items() if name in names)
    return {each for top in tops for each in top.descendants(saved) if each.is_tensor}


def _flattened(
    layer: Any, pairing: _Pairing
) -> tuple[dict[str, Any], set[str], dict[str, SavedNode | None]]:
    """Return the values under a layer by path, those that the file need not have, and nodes."""
    found, optional, seen = {}, set(), set()
    parts: dict[str, SavedNode | None] = {}
    queue = [("", layer)]
    for path, member in queue:
        if id(member) in seen:
            continue
        seen.add(id(member))
        if isinstance(member, keras.random.SeedGenerator):
            optional.add(f"{path}/state")
            found[f"{path}/state"] = members.SeedGeneratorAdapter().children(member)["state"]
        elif isinstance(member, dict):
            queue += ((keys.join_path(path, name), each) for name, each in member.items())
        elif isinstance(member, keras.Layer | keras.Metric):
            inside, nodes = members.members_of(member), pairing.parts[id(member)]
            inside |= assets.part_of(member, assets.NAME in nodes)
            if isinstance(
                member, keras.layers.RNN
            ):  # Keras's files lack a stateful layer's states.
                optional.update(
                    keys.join_path(path, f"states/{n}") for n in inside.get("states", ())
                )
            if store := nodes.get(own_variables.NAME):
                variables = _take_variables(member, inside)
                seen.update(map(id, variables.values()))
                loader = own_variables.FromKerasFile(member, variables, store, pairing.nodes)
                inside[own_variables.NAME] = Adapted(own_variables.Part(member), loader)
                for name, (check, node) in loader.checks.items():
                    inside[name], nodes[name] = check, node
            parts |= {keys.join_path(path, name): node for name, node in nodes.items()}
            queue += ((keys.join_path(path, name), each) for name, each in inside.items())
        else:
            found[path] = member
    return found, optional, _by_path(found, pairing.nodes) | parts


def _take_variables(layer: Any, inside: dict[str, Any]) -> dict[str, Any]:
    """Remove what the layer's `load_own_variables` fills from its members, and return it."""
    own, taken = set(map(id, members.own_variables(layer))), {}
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        taken = dict(inside.pop("module").state_dict(keep_vars=True))

    def take(holder: dict[str, Any], start: str) -> None:
        for name, member in list(holder.items()):
            variable = member.obj if isinstance(member, Adapted) else member
            if isinstance(member, dict):
                take(member, keys.join_path(start, name))
            elif id(variable) in own:
                taken[keys.join_path(start, name)] = variable
                del holder[name]

    take(inside, "")
    return taken


def _by_path(
    live: Mapping[str, Any], nodes: Mapping[int, SavedNode]
) -> dict[str, SavedNode | None]:
    return {
        path: nodes.get(id(member.obj if isinstance(member, Adapted) else member))
        for path, member in live.items()
    }


class _Pairing:
    def __init__(self) -> None:
        self.nodes: dict[int, SavedNode] = {}  # By the `id` of a live object.
        # By the `id` of a layer, the nodes of the children that we make up for it.
        self.parts: dict[int, dict[str, SavedNode]] = collections.defaultdict(dict)
        self.spare: set[SavedNode] = set()  # The saved values that nothing needs.

    def add(self, live: Any, saved: SavedNode | None) -> None:
        if saved is None or id(live) in self.nodes:
            return
        if isinstance(live, dict):
            self._add_container(live, saved)
            return
        self.nodes[id(live)] = saved
        if not isinstance(live, keras.Layer | keras.Metric):
            return
        edges, note = saved.children, saved.annotation
        is_empty = isinstance(live, keras.Layer) and not (live.built or live.weights)
        needs_no_build = hasattr(live, "load_assets") or hasattr(live, "bin_boundaries")
        if is_empty and saved.has_values and not needs_no_build:
            raise not_built(live)
        if note and note.is_old_layout:
            self._add_old_layout(live, saved, note)
        elif note:
            self._add_new_layout(live, saved, note)
        elif "_torch_params" in edges:  # Version 0.1 saved a layer on torch as a torch module.
            parameters = edges["_torch_params"].children
            for variable in live.variables:
                self.add(variable, parameters.get(variable.path))
        elif "_all_variables" in edges and "variables" in edges:  # It is from `model.export`.
            self._zip(live, "variables", live.variables, listed(saved, "variables"))
        elif members.has_layer_list(live):
            self._add_tensorflow_layers(live, edges.get("_functional", saved))
        self._add_attributes(live, edges, note)

    def add_trained_variables(self, optimizer: Any) -> None:
        """For the layers in a list or dict, Keras 3 gives TensorFlow no other path than this."""
        if isinstance(optimizer, keras.Optimizer) and id(optimizer) in self.nodes:
            saved = listed(self.nodes[id(optimizer)], "_trainable_variables")
            pairs = list(zip(members.trained_variables(optimizer), saved, strict=False))
            agrees = all(self.nodes.get(id(variable), node) == node for variable, node in pairs)
            if agrees and len(saved) == len(members.trained_variables(optimizer)):
                self.nodes |= {id(variable): node for variable, node in pairs}

    def _add_attributes(
        self, live: Any, edges: dict[str, SavedNode], note: LayerNote | None
    ) -> None:
        if note:  # These go by their places, and their names are not those of attributes.
            placed = {*note.layers.values(), *(each for _, each in note.weights)}
            edges = {name: each for name, each in edges.items() if each.number not in placed}
        has_store = own_variables.NAME in self.parts[id(live)]
        own = set(map(id, members.own_variables(live))) if has_store else ()
        for name, member in members.attributes_of(live).items():
            if id(member) in own:
                continue
            spellings = name, name.lstrip("_"), f"_{name}", f"depthwise_{name}"
            self.add(member, next((edges[each] for each in spellings if each in edges), None))
        for variable in () if has_store else members.own_variables(live):
            self.add(variable, edges.get(variable.name))

    def _add_container(self, items: dict[str, Any], saved: SavedNode) -> None:
        names, edges = list(items), saved.children
        if saved.annotation:
            kinds = ("container" if type(x) is dict else type(x).__name__ for x in items.values())
            names = class_keys(list(kinds))
        for name, item in zip(names, items.values(), strict=True):
            self.add(item, edges.get(name))

    def _add_old_layout(self, live: Any, saved: SavedNode, note: LayerNote) -> None:
        weights = live.trainable_weights + live.non_trainable_weights
        if note.layers:
            layers = [each for each in getattr(live, "layers", [live]) if each.weights]
            self._zip(
                live, "layers with weights", layers, list(map(saved.at, note.layers.values()))
            )
            weights = members.own_variables(live) if note.weights else []
        self._zip(live, "weights", weights, [node for _, node in _weights(saved)])

    def _add_new_layout(self, live: Any, saved: SavedNode, note: LayerNote) -> None:
        self._add_own_variables(live, saved, note)
        self._add_adapted_state(live, saved, note)
        held = getattr(live, "layers", None) if note.layers else None
        layers = list(held.values() if isinstance(held, dict) else held or ())
        is_subclassed = isinstance(live, keras.Model) and not members.has_layer_list(live)
        if note.may_be_of_keras_2 and layers and is_subclassed:
            self._add_attributes(live, saved.children, note)
            layers = _in_order_of_the_file(live, note, self.nodes)
        layer_keys = class_keys([type(each).__name__ for each in layers])
        for key, layer in zip(layer_keys, layers, strict=True):
            self.add(layer, saved.at(note.layers[key]) if key in note.layers else None)

    def _add_own_variables(self, live: Any, saved: SavedNode, note: LayerNote) -> None:
        own, weights = members.own_variables(live), _weights(saved)
        if hasattr(live, "load_own_variables"):
            stored = own_variables.plain_order(live, own)
            if weights and note.store is not None and not stored:
                self.parts[id(live)][own_variables.NAME] = saved.at(note.store)
                return
            own = stored or own
        if len(own) == len(weights):
            for variable, (_, node) in zip(own, weights, strict=True):
                # Keras saves a shared variable with each layer that has it, and the last one counts.
                self.spare.update(filter(None, [self.nodes.get(id(variable))]))
                self.nodes[id(variable)] = node
        for variable in own:
            self.add(variable, dict(weights).get(variable.name))

    def _add_adapted_state(self, live: Any, saved: SavedNode, note: LayerNote) -> None:
        for name, number in note.adapted.items():
            node = saved.at(number)
            if (
                name == assets.NAME
                and hasattr(live, "load_assets")
                and not assets.part_of(live, True)
            ):
                # `TextVectorization` writes the vocabulary of its sublayer once more.
                self.spare.update(node.descendants())
                for inner in members.leaves(members.attributes_of(live)):
                    self.parts[id(inner)].setdefault(name, node)
            else:
                self.parts[id(live)][name] = node
                if hasattr(live, "load_assets" if name == assets.NAME else name):
                    self.spare.update(node.descendants())  # It is taken or excluded as a whole.

    def _add_tensorflow_layers(self, model: Any, holder: SavedNode) -> None:
        layers, edges = [each for each in model.layers if each.weights], holder.children
        if "_operations" in edges:  # Keras 3.
            saved = [each for each in listed(holder, "_operations") if each.has_values]
        else:
            names = (f"layer_with_weights-{number}" for number in itertools.count())
            saved = [edges[name] for name in itertools.takewhile(edges.__contains__, names)]
        if saved:
            self._zip(model, "layers with weights", layers, saved)

    def _zip(self, owner: Any, what: str, live: Sequence[Any], saved: Sequence[SavedNode]) -> None:
        if len(live) != len(saved):
            raise MismatchError(
                f"the Keras layer {owner.name!r} has {len(live)} {what}, but the checkpoint has "
                f"{len(saved)}, and this kind of file is matched by position"
            )
        for each, node in zip(live, saved, strict=True):
            self.add(each, node)


def _in_order_of_the_file(model: Any, note: LayerNote, elsewhere: Container[int]) -> list[Any]:
    """Keras 2 lists the layers in a dict by their keys, and Keras 3 as they were added."""
    layers = _keras_2_layers(model)
    if list(map(id, layers)) != list(map(id, model.layers)) and not note.is_of_keras_2:
        raise MismatchError(
            f"the Keras model {model.name!r} keeps layers in a dict, which Keras 2 saves by the "
            "order of the keys and Keras 3 as they were added, and the file does not say which "
            "wrote it. For Keras 2, fill the dict in the order of its keys. For Keras 3, use "
            "load_weights"
        )
    # Keras 3 also counts the layers that it saved under an attribute, which leaves gaps in the keys.
    keyed = zip(class_keys([type(each).__name__ for each in layers]), layers, strict=True)
    has_gaps = note.layers.keys() <= {key for key, each in keyed if id(each) not in elsewhere}
    return layers if has_gaps else [each for each in layers if id(each) not in elsewhere]


def _weights(saved: SavedNode) -> list[tuple[str, SavedNode]]:
    """Return the named weights that one of Keras's own files lists for a layer or an optimizer."""
    note = saved.annotation
    return [(name, saved.at(number)) for name, number in note.weights] if note else []


def translate_optimizer(
    optimizer: Any, saved: SavedNode, by_slots: Adapter, model: Any
) -> Translation:
    """`by_slots` is the adapter to use if the file says which variable each slot belongs to."""
    edges, note = saved.children, saved.annotation
    if "iter" in edges and not note:
        slots = [(v, _OLD_SLOTS.get(name, name), slot) for v, name, slot in saved.slots]
        return Translation(by_slots, {"iterations": edges["iter"]}, slots)
    # A schedule computes the first, and the list of weights has the second too.
    copies = _tensors_under(saved, "_current_learning_rate", *["inner_optimizer"] * bool(note))
    if not (note or "_trainable_variables" in edges) and (slots := _named_slots(optimizer, saved)):
        own = {name: edges[f"_{name}"] for name in _SETTINGS if f"_{name}" in edges}
        return Translation(by_slots, own, slots, copies)
    named = members.without_underscores(members.attributes_of(optimizer))
    paths = {id(each): name for name, each in named.items()}
    variables = {
        paths.get(id(each), f"variables/{number}"): each
        for number, each in enumerate(optimizer.variables)
    }
    if note and note.store is not None and own_variables.has_custom_methods(optimizer):
        store = saved.at(note.store)
        loader = own_variables.FromKerasFile(optimizer, variables, store, ())
        part = {own_variables.NAME: Adapted(own_variables.Part(optimizer), loader)}
        return Translation(Listed(part), {own_variables.NAME: store}, None, copies)
    children = {path: members.as_counter(each) for path, each in variables.items()}
    nodes = _by_position(optimizer, saved, model, named.get("learning_rate"), copies)
    return Translation(Listed(children), _by_path(children, nodes), None, copies, {"learning_rate"})


def _by_position(
    optimizer: Any, saved: SavedNode, model: Any, rate: Any, copies: set[SavedNode]
) -> dict[int, SavedNode]:
    """Return the saved node of each of an optimizer's variables, by its `id`."""
    edges, weights, live = saved.children, _weights(saved), list(optimizer.variables)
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
