"""Arranging the datasets of a Keras file under the names of their layers and weights."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from checkpoint.formats.keras.hdf5 import Group
from checkpoint.formats.keras.layer_notes import LayerNote, class_keys
from checkpoint.formats.leaves import Leaf
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.support.phrases import natural

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
# The new layout only numbers a layer's weights. Its kind and their count tell which is which.
_WEIGHT_NAMES = {
    r"((einsum|_?query|_?key|_?value|_?output)_)?dense": ["kernel", "bias"],
    r"conv[123]d(_transpose)?|depthwise_conv[12]d": ["kernel", "bias"],
    r"separable_conv[12]d": ["depthwise_kernel", "pointwise_kernel", "bias"],
    r"cell|(conv_)?(lstm|gru|simple_rnn)_cell": ["kernel", "recurrent_kernel", "bias"],
}
_ONLY_IF_ALL = {
    "embedding": ["embeddings"],
    "batch_normalization": ["gamma", "beta", "moving_mean", "moving_variance"],
    "(layer|group)_normalization": ["gamma", "beta"],
}


class _Draft(NamedTuple):
    """A note, with the parts of the tree that its weights and layers will be the nodes of."""

    tree: dict[str, Any]
    note: LayerNote
    weights: list[tuple[str, Any]]
    layers: dict[str, Any]
    store: dict[str, Leaf]
    adapted: dict[str, Any]


class Layout:
    """The tree of a file, and what a Keras model or a conversion needs to know besides."""

    def __init__(self, top: Group, config: Any, assets: Mapping[str, bytes], version: str) -> None:
        """`assets` has the files of a `.keras` by their paths, which begin as their layers' do."""
        self._drafts: list[_Draft] = []
        self._version = version
        self._assets = _by_owner(top, assets)
        weights = top.get("model_weights")
        if not isinstance(weights, Group) or "layer_names" not in weights.names:
            weights = top
        if "layer_names" in weights.names:
            self.tree = self._old_model(top, weights)
        else:
            self.tree = self._object(top, "", _dict(config))

    def annotate(self, graph: SavedGraph, nodes: Mapping[int, int]) -> None:
        """`nodes` has the node of each part of the tree, by its `id`."""

        def numbered(parts: Iterable[tuple[str, Any]]) -> list[tuple[str, int]]:
            return [(name, nodes[id(part)]) for name, part in parts if id(part) in nodes]

        found = {}
        for tree, note, weights, layers, store, adapted in self._drafts:
            if id(tree) in nodes:
                note.weights, note.layers = numbered(weights), dict(numbered(layers.items()))
                note.adapted = dict(numbered(adapted.items()))
                if store:
                    note.store = graph.add_node()
                    for key, node in numbered(store.items()):
                        graph.link(note.store, key, node)
                found[nodes[id(tree)]] = note
        graph.annotations = found

    def _draft(self, name: str, config: dict[str, Any], is_old_layout: bool) -> _Draft:
        self._drafts.append(_Draft({}, LayerNote(name, config, is_old_layout), [], {}, {}, {}))
        return self._drafts[-1]

    def _old_model(self, top: Group, weights: Group) -> dict[str, Any]:
        config = _config_in(top, "model_config")
        configs = {str(_settings(each).get("name")): each for each in _layer_configs(config)}
        tree, _, own_weights, layers, *_ = self._draft("", config, True)
        for name in weights.names["layer_names"]:
            layers[name] = self._old_layer(_take(weights, name), name, configs.get(name, {})).tree
            _put(tree, [name], layers[name])
        if isinstance(own := weights.pop("top_level_model_weights", None), Group):
            draft = self._old_layer(own, "", {})
            own_weights += draft.weights
            for name, each in draft.tree.items():
                _put(tree, [name], each)
        if isinstance(optimizer := top.pop("optimizer_weights", None), Group):
            config = _dict(_config_in(top, "training_config").get("optimizer_config"))
            _put(tree, ["optimizer"], self._old_layer(optimizer, "", config).tree)
        for name, rest in self._object(top, "", {}).items():
            _put(tree, [name], rest)
        return tree

    def _old_layer(self, group: Group | Leaf, layer: str, config: dict[str, Any]) -> _Draft:
        """Keras names a weight "dense/kernel:0", "model/dense/kernel" or, at first, "dense_1_W"."""
        if not isinstance(group, Group):
            raise ValueError(f"the layer {layer!r} is no group")
        draft = self._draft(layer, config, True)
        for name in group.names.get("weight_names", ()):
            path = "/" + re.sub(":[0-9]+$", "", name)
            _, has_layer, rest = path.partition(f"/{layer}/")
            if not (layer and has_layer):
                rest = path[1:].removeprefix(f"{layer}_") if layer and "/" not in name else path[1:]
            draft.weights.append((rest, _take(group, name)))
            _put(draft.tree, rest.split("/"), draft.weights[-1][1])
        for name, other in self._object(group, "", {}).items():
            _put(draft.tree, [name], other)
        return draft

    def _object(self, group: Group, kind: str, config: dict[str, Any]) -> dict[str, Any]:
        """An object has its weights in `vars`, its layers in a list, and others by attribute."""
        given = _given_name(group) or str(_settings(config).get("name", ""))
        tree, note, weights, layers, store, adapted = self._draft(given, config, False)
        note.is_of_keras_2 = self._version.startswith("2.")
        note.may_be_of_keras_2 = note.is_of_keras_2 or not (self._version or _given_name(group))
        for name, member in group.items():
            if isinstance(member, Leaf):
                _put(tree, [name], member)
            elif name == "vars":
                store |= _leaves(member)
                own = self._object(member, "", {})
                numbers = sorted(own, key=natural)
                is_numbered = all(number.isdigit() for number in numbers)
                names = _weight_names(kind * is_numbered, [own[n] for n in numbers]) or numbers
                for weight, number in zip(names, numbers, strict=True):
                    weights.append((weight, own[number]))
                    _put(tree, [weight], own[number])
            elif name in _LAYER_LISTS:
                listed = _layer_configs(config)
                keys = class_keys([str(each.get("class_name")) for each in listed])
                configs = dict(zip(keys, listed, strict=True))
                places = {key: place for place, key in enumerate(configs)}
                note.knows_order = bool(configs)
                for key in sorted(member, key=lambda k: (places.get(k, len(places)), natural(k))):
                    layer, its_config = member[key], configs.get(key, {})
                    if isinstance(layer, Group):
                        layers[key] = self._object(layer, _kind(key), its_config)
                        called = _given_name(layer) or _settings(its_config).get("name", key)
                        _put(tree, [str(called)], layers[key])
                    else:
                        _put(tree, [key], layer)
            else:
                compiled = _dict(config.get("compile_config")) if name == "optimizer" else {}
                _put(tree, [name], self._object(member, _kind(name), _dict(compiled.get(name))))
        if files := self._assets.get(id(group)):
            adapted["assets"] = {"files": files}
        elif vocabulary := _given_vocabulary(config):
            adapted["assets"] = {"given": vocabulary}
        if boundaries := _adapted_boundaries(config):
            adapted["bin_boundaries"] = boundaries
        for name, part in adapted.items():
            _put(tree, [name], part)
        return tree


def _given_vocabulary(config: dict[str, Any]) -> bytes:
    """A vocabulary from the constructor is in no asset. As JSON it is one value, however long."""
    settings = _settings(config)
    if config.get("class_name") not in _LOOKUPS or not isinstance(settings.get("vocabulary"), list):
        return b""
    return json.dumps([settings["vocabulary"], settings.get("idf_weights")]).encode()


def _adapted_boundaries(config: dict[str, Any]) -> list[Any]:
    """A `Discretization` keeps what `adapt` found in its configuration."""
    settings = _settings(config)
    is_adapted = config.get("class_name") == "Discretization" and settings.get("num_bins")
    boundaries = settings.get("bin_boundaries")
    return list(boundaries) if is_adapted and isinstance(boundaries, list) else []


def _by_owner(top: Group, assets: Mapping[str, bytes]) -> dict[int, dict[str, bytes]]:
    """Give each file to the innermost object on its path, by the `id` of that object's group."""
    owned: dict[int, dict[str, bytes]] = {}
    for path, content in assets.items():
        steps = path.split("/")
        group, owner, start = top, top, 0
        for depth, step in enumerate(steps[:-1], 1):
            if not isinstance(inner := group.get(step), Group):
                break
            group = inner
            if "vars" in group:
                owner, start = group, depth
        owned.setdefault(id(owner), {})["/".join(steps[start:])] = content
    return owned


def _leaves(group: Group, start: str = "") -> Iterator[tuple[str, Leaf]]:
    """HDF5 makes groups of a key that has slashes in it."""
    for name, member in group.items():
        if isinstance(member, Group):
            yield from _leaves(member, f"{start}{name}/")
        else:
            yield start + name, member


def _take(group: Group, path: str) -> Group | Leaf:
    *steps, last = path.split("/")
    holder: Any = group
    for step in steps:
        holder = holder[step]
    if last not in holder:
        raise ValueError(f"it lists {path!r}, which it does not have")
    found: Group | Leaf = holder.pop(last)
    return found


def _put(tree: dict[str, Any], steps: list[str], value: Any) -> None:
    """Empty groups are left out. A name that is taken gets a number, so that nothing is lost."""
    if isinstance(value, dict) and not value:
        return
    while len(steps) > 1 and isinstance(tree.setdefault(steps[0], {}), dict):
        tree, steps = tree[steps[0]], steps[1:]
    name = "/".join(steps)
    tree[f"{name}~{len(tree)}" if name in tree else name] = value


def _kind(key: str) -> str:
    return re.sub("_[0-9]+$", "", key)


def _given_name(layer: Group) -> str | None:
    own = layer.get("vars")
    return next(iter(own.names.get("name", ())), None) if isinstance(own, Group) else None


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return _dict(config.get("config"))


def _config_in(group: Group, attribute: str) -> dict[str, Any]:
    """The weights can be read without it, so one that is not JSON counts as absent."""
    try:
        return _dict(json.loads("".join(group.names.get(attribute, ()))))
    except (ValueError, RecursionError):
        return {}


def _layer_configs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The configuration of an early `Sequential` is nothing but this list."""
    listed = _settings(config).get("layers", config.get("config"))
    return list(map(_dict, listed)) if isinstance(listed, list) else []


def _weight_names(kind: str, weights: list[Any]) -> list[str] | None:
    """Return None where there is any doubt, as for a quantized layer."""
    if not all(isinstance(each, Leaf) and each.dtype.is_floating for each in weights):
        return None
    for table, optional in (_WEIGHT_NAMES, 1), (_ONLY_IF_ALL, 0):
        for pattern, names in table.items():
            if re.fullmatch(pattern, kind) and 0 <= len(names) - len(weights) <= optional:
                return names[: len(weights)]
    return None
