"""Finding a live Keras layer's values in files that Keras or TensorFlow wrote.

Each kind of file has another structure, so the live variables are paired with saved nodes here, by
the rules of the loader that reads such a file. The matcher then gets one flat `Translation`.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras

from checkpoint.adapters.keras import assets, members, own_variables
from checkpoint.errors import MismatchError
from checkpoint.formats.keras.layer_notes import LayerNote, class_keys
from checkpoint.formats.keras.slot_lists import listed
from checkpoint.graph import keys
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapted, Adapter, Translation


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
    totals = tensors_under(saved, "metrics", "keras_api") - set(pairing.nodes.values())
    return Translation(Listed(children), nodes, ignored=totals | pairing.spare, optional=optional)


def tensors_under(saved: SavedNode, *names: str) -> set[SavedNode]:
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
            # The files of Keras lack the states that a stateful layer carries to the next batch.
            states = inside.get("states", ()) if isinstance(member, keras.layers.RNN) else ()
            optional.update(keys.join_path(path, f"states/{number}") for number in states)
            if store := nodes.get(own_variables.NAME):
                taken = _take_variables(member, inside)
                seen.update(map(id, taken.values()))
                loader = own_variables.FromKerasFile(member, taken, store, pairing.nodes)
                inside[own_variables.NAME] = Adapted(own_variables.Part(member), loader)
                for name, (check, node) in loader.checks.items():
                    inside[name], nodes[name] = check, node
            else:
                for name, copy in own_variables.copies_in_store(member).items():
                    optional.add(place := keys.join_path(path, name))
                    found[place], parts[place] = copy, None
            parts |= {keys.join_path(path, name): node for name, node in nodes.items()}
            queue += ((keys.join_path(path, name), each) for name, each in inside.items())
        else:
            found[path] = member
    return found, optional, by_path(found, pairing.nodes) | parts


def _take_variables(layer: Any, inside: dict[str, Any]) -> dict[str, Any]:
    """Remove what the layer's `load_own_variables` fills from its members, and return it."""
    own, taken = set(map(id, members.own_variables(layer))), {}
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        inside.pop("other_weights", None)  # These only wrap the module's parameters.
        state = inside.pop("module").state_dict(keep_vars=True)
        untied = {id(each): name for name, each in state.items() if keras.ops.is_tensor(each)}
        taken = {name: state[name] for name in untied.values()}

    def take(holder: dict[str, Any], start: str) -> None:
        for name, member in list(holder.items()):
            variable = member.obj if isinstance(member, Adapted) else member
            if isinstance(member, dict):
                take(member, keys.join_path(start, name))
            elif id(variable) in own:
                taken[keys.join_path(start, name)] = member
                del holder[name]

    take(inside, "")
    return taken


def by_path(live: Mapping[str, Any], nodes: Mapping[int, SavedNode]) -> dict[str, SavedNode | None]:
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
        self._zip(live, "weights", weights, [node for _, node in weights_of(saved)])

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
        own, weights = members.own_variables(live), weights_of(saved)
        if hasattr(live, "load_own_variables"):
            stored = own_variables.plain_order(live, own)
            if weights and note.store is not None and not stored:
                self.parts[id(live)][own_variables.NAME] = saved.at(note.store)
                return
            own = stored or own
        if len(own) == len(weights):
            for variable, (_, node) in zip(own, weights, strict=True):
                # Keras saves a shared variable with each layer that has it. The last one counts.
                self.spare.update(filter(None, [self.nodes.get(id(variable))]))
                self.nodes[id(variable)] = node
        for variable in own:
            self.add(variable, dict(weights).get(variable.name))

    def _add_adapted_state(self, live: Any, saved: SavedNode, note: LayerNote) -> None:
        places = {*assets.part_of(live, is_saved=True), *members.bin_boundaries(live)}
        for name, number in note.adapted.items():
            if name in places:
                takers = [live]
            elif name == assets.NAME and isinstance(live, keras.layers.TextVectorization):
                takers = list(members.leaves(members.attributes_of(live)))  # Its lookup layer.
            else:
                continue
            for each in takers:
                self.parts[id(each)][name] = saved.at(number)
            self.spare.update(saved.at(number).descendants())  # It is taken or excluded as a whole.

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
    layers = keras_2_layers(model)
    if list(map(id, layers)) != list(map(id, model.layers)) and not note.is_of_keras_2:
        raise MismatchError(
            f"the Keras model {model.name!r} keeps layers in a dict, which Keras 2 saves by the "
            "order of the keys and Keras 3 as they were added, and the file does not say which "
            "wrote it. For Keras 2, fill the dict in the order of its keys. For Keras 3, use "
            "load_weights"
        )
    # Keras 3 also counts the layers that it saved under an attribute, so its keys have gaps.
    keyed = zip(class_keys([type(each).__name__ for each in layers]), layers, strict=True)
    has_gaps = note.layers.keys() <= {key for key, each in keyed if id(each) not in elsewhere}
    return layers if has_gaps else [each for each in layers if id(each) not in elsewhere]


def weights_of(saved: SavedNode) -> list[tuple[str, SavedNode]]:
    """Return the named weights that one of Keras's own files lists for a layer or an optimizer."""
    note = saved.annotation
    return [(name, saved.at(number)) for name, number in note.weights] if note else []


def keras_2_layers(layer: Any) -> list[Any]:
    layers = list(vars(layer).get("_layers", ()))
    for name in members.attributes_of(layer):
        if isinstance(held := getattr(layer, name), dict):  # Keras 2 goes by the keys' order.
            inside = [
                held[key] for key in sorted(held, key=str) if id(held[key]) in map(id, layers)
            ]
            in_order = iter(inside)
            layers = [next(in_order) if id(x) in map(id, inside) else x for x in layers]
    return layers
