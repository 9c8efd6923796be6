"""The children of a Keras object. No name here is one that Keras numbers by itself."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from checkpoint.adapters.keras import assets
from checkpoint.adapters.keras import own_variables as stores
from checkpoint.adapters.keras.variables import COUNTER, VariableAdapter
from checkpoint.adapters.methods import StatePart
from checkpoint.protocol.adapter import Adapted, Adapter
from trackable import Trackable

# Keras's own lists of what an object holds, and what `compile` keeps only to report progress.
_BOOKKEEPING = re.compile(
    "_(((non_)?trainable_)?variables|layers|metrics|seed_generators|functional|operations.*"
    "|torch_params|modules|parameters|buffers|self_.*|compiled?_.*|loss_tracker|jax_state)"
)


class SeedGeneratorAdapter(Adapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return {"state": Adapted(obj.state, COUNTER)}


def has_layer_list(obj: Any) -> bool:
    return isinstance(obj, keras.Sequential | keras.Function)


def own_variables(obj: Any) -> list[Any]:
    """Return those that are not a sublayer's, in the order in which Keras's files have them."""
    own = vars(obj)
    if isinstance(obj, keras.metrics.Metric):
        return list(own.get("_variables", ()))
    return [*own.get("_trainable_variables", ()), *own.get("_non_trainable_variables", ())]


def attributes_of(obj: Any) -> dict[str, Any]:
    """Return the attributes that hold state. Containers become dicts of the items that do."""
    found = {}
    for name, value in (vars(obj) | vars(obj).get("_modules", {})).items():
        if not _BOOKKEEPING.fullmatch(name) and (state := _pruned(value, set())) is not None:
            found[name] = state
    if isinstance(obj, keras.layers.TorchModuleWrapper):
        found["module"] = obj.module
    return found


def _pruned(value: Any, above: set[int]) -> Any:
    kinds = keras.Variable, keras.Layer, keras.Metric, keras.Optimizer, keras.random.SeedGenerator
    if isinstance(value, (*kinds, Trackable)):
        return value
    if not isinstance(value, list | tuple | dict) or id(value) in above:
        return None
    items = value.items() if isinstance(value, dict) else enumerate(value)
    inside = above | {id(value)}
    kept = {str(key): _pruned(item, inside) for key, item in items}
    return {key: item for key, item in kept.items() if item is not None} or None


def leaves(value: Any) -> Iterator[Any]:
    """Yield what is in the nested dicts that `attributes_of` makes."""
    if isinstance(value, dict):
        for item in value.values():
            yield from leaves(item)
    else:
        yield value


def without_underscores(attributes: dict[str, Any]) -> dict[str, Any]:
    """Which of its attributes are private changes from one release of Keras to the next."""
    return {
        name if name.lstrip("_") in attributes else name.lstrip("_"): value
        for name, value in attributes.items()
    }


def members_of(obj: Any) -> dict[str, Any]:
    """Return the children of a layer, a model or a metric."""
    if sync := getattr(obj, "state_sync", None) or getattr(obj, "jax_state_sync", None):
        sync()  # While `fit` runs on JAX, the variables are emptied between two steps.
    members = _by_position("layers", obj.layers) if has_layer_list(obj) else {}
    members |= without_underscores(attributes_of(obj))
    named = set(map(id, leaves(members)))
    for name, held in {
        "weights": own_variables(obj),
        "layers": () if has_layer_list(obj) else vars(obj).get("_layers", ()),
        "seed_generators": vars(obj).get("_seed_generators", ()),
    }.items():
        members |= _by_position(f"other_{name}", [each for each in held if id(each) not in named])
    if isinstance(obj, keras.layers.Normalization):  # It computes with copies of its variables.
        finalizing = VariableAdapter(obj.finalize_state)
        for name, member in members.items():
            if isinstance(member, keras.Variable):
                members[name] = Adapted(member, COUNTER if name == "count" else finalizing)
    return members | bin_boundaries(obj) | stores.part_of(obj) | assets.part_of(obj)


def _by_position(name: str, items: Sequence[Any]) -> dict[str, Any]:
    return {name: {str(i): item for i, item in enumerate(items)}} if items else {}


def bin_boundaries(layer: Any) -> dict[str, StatePart]:
    """`adapt` leaves these outside any variable."""
    if not isinstance(layer, keras.layers.Discretization) or layer.num_bins is None:
        return {}
    get = functools.partial(getattr, layer, "bin_boundaries")
    put = functools.partial(setattr, layer, "bin_boundaries")
    return {"bin_boundaries": StatePart(lambda: get() and list(get()), put)}


def trained_variables(optimizer: Any) -> list[Any]:
    return list(vars(optimizer).get("_trainable_variables", ())) if optimizer.built else []


def slot_lists(optimizer: Any) -> dict[str, list[Any]]:
    """Return the lists that have a variable, or None, for each variable that is trained."""
    count, own = len(trained_variables(optimizer)), set(map(id, optimizer.variables))
    return {
        name.lstrip("_"): list(value)
        for name, value in vars(optimizer).items()
        if isinstance(value, list) and len(value) == count and not _BOOKKEEPING.fullmatch(name)
        if any(id(each) in own for each in value)
    }


def optimizer_members(optimizer: Any) -> dict[str, Any]:
    """Return the children of an optimizer: all of its state that is not in `slot_lists`."""
    slots = slot_lists(optimizer)
    members = {
        name: value
        for name, value in without_underscores(attributes_of(optimizer)).items()
        # A dict of variables has their automatic names as its keys.
        if name not in slots and not isinstance(value, dict)
    }
    named = {*map(id, members.values()), *(id(slot) for each in slots.values() for slot in each)}
    rest = [each for each in vars(optimizer)["_variables"] if id(each) not in named]
    members |= _by_position("other_variables", rest)
    return {name: as_counter(member) for name, member in members.items()} | stores.part_of(
        optimizer
    )


def as_counter(member: Any) -> Any:
    is_counter = isinstance(member, keras.Variable) and "int" in member.dtype and not member.shape
    return Adapted(member, COUNTER) if is_counter else member
