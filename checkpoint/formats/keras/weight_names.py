"""Arranging the datasets of a Keras file under the names of their layers and weights."""

from __future__ import annotations

import collections
import re
from typing import Any

from checkpoint.formats.keras.hdf5 import Group
from checkpoint.formats.leaves import Leaf
from checkpoint.support.phrases import natural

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


def tree_of(top: Group, config: Any) -> dict[str, Any]:
    weights = top.get("model_weights")
    if not isinstance(weights, Group) or "layer_names" not in weights.names:
        weights = top
    if "layer_names" not in weights.names:
        return _object(top, "", config)
    tree: dict[str, Any] = {}
    for name in weights.names["layer_names"]:
        _put(tree, [name], _old_layer(_take(weights, name), name))
    if isinstance(own := weights.pop("top_level_model_weights", None), Group):
        for name, each in _old_layer(own, "").items():
            _put(tree, [name], each)
    if isinstance(optimizer := top.pop("optimizer_weights", None), Group):
        _put(tree, ["optimizer"], _old_layer(optimizer, ""))
    for name, rest in _object(top, "", None).items():
        _put(tree, [name], rest)
    return tree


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


def _old_layer(group: Group | Leaf, layer: str) -> dict[str, Any]:
    """Keras names a weight "dense/kernel:0", "model/dense/kernel" or, at first, "dense_1_W"."""
    if not isinstance(group, Group):
        raise ValueError(f"the layer {layer!r} is no group")
    tree: dict[str, Any] = {}
    for name in group.names.get("weight_names", ()):
        path = "/" + re.sub(":[0-9]+$", "", name)
        _, has_layer, rest = path.partition(f"/{layer}/")
        if not (layer and has_layer):
            rest = path[1:].removeprefix(f"{layer}_") if layer and "/" not in name else path[1:]
        _put(tree, rest.split("/"), _take(group, name))
    for name, other in _object(group, "", None).items():
        _put(tree, [name], other)
    return tree


def _object(group: Group, kind: str, config: Any) -> dict[str, Any]:
    """An object has its own weights in `vars`, its layers in a list, and others by attribute."""
    tree: dict[str, Any] = {}
    for name, member in group.items():
        if isinstance(member, Leaf):
            _put(tree, [name], member)
        elif name == "vars":
            own = _object(member, "", None)
            numbers = sorted(own, key=natural)
            names = _weight_names(kind, [own[number] for number in numbers]) or numbers
            for weight, number in zip(names, numbers, strict=True):
                _put(tree, [weight], own[number])
        elif name in _LAYER_LISTS:
            configs = _layer_configs(config)
            places = {key: place for place, key in enumerate(configs)}
            for key in sorted(member, key=lambda key: (places.get(key, len(places)), natural(key))):
                layer, its_config = member[key], configs.get(key, {})
                if isinstance(layer, Group):
                    given = _given_name(layer) or its_config.get("config", {}).get("name", key)
                    _put(tree, [str(given)], _object(layer, _kind(key), its_config))
                else:
                    _put(tree, [key], layer)
        else:
            _put(tree, [name], _object(member, _kind(name), None))
    return tree


def _kind(key: str) -> str:
    """In a list, Keras calls each layer after its class, and numbers those of one class."""
    return re.sub("_[0-9]+$", "", key)


def _given_name(layer: Group) -> str | None:
    own = layer.get("vars")
    return next(iter(own.names.get("name", ())), None) if isinstance(own, Group) else None


def _layer_configs(config: Any) -> dict[str, Any]:
    """Return the configuration of each layer of a model, by its key in the list of layers."""
    found = {}
    counts: collections.Counter[str] = collections.Counter()
    for layer in (config or {}).get("config", {}).get("layers", ()):
        kind = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", layer["class_name"]))
        kind = re.sub("([a-z])([A-Z])", r"\1_\2", kind).lower()
        found[f"{kind}_{counts[kind]}" if counts[kind] else kind] = layer
        counts[kind] += 1
    return found


def _weight_names(kind: str, weights: list[Any]) -> list[str] | None:
    """Return None where there is any doubt, as for a quantized layer."""
    if not all(isinstance(each, Leaf) and each.dtype.is_floating for each in weights):
        return None
    for table, optional in (_WEIGHT_NAMES, 1), (_ONLY_IF_ALL, 0):
        for pattern, names in table.items():
            if re.fullmatch(pattern, kind) and 0 <= len(names) - len(weights) <= optional:
                return names[: len(weights)]
    return None
