"""Running the `save_own_variables` and `load_own_variables` of a Keras object."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from checkpoint.adapters.keras.snapshots import snapshot, variable_keeper
from checkpoint.adapters.keras.variables import VariableAdapter
from checkpoint.adapters.methods import StatePart
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapted, Adapter, SavedValues, Translation
from checkpoint.support.undo import Undo

NAME = "own_variables"
_UNLISTED = "store"


class Part:
    """Stands for a part of an object's state. The object itself is already a node of the graph."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


def has_custom_methods(obj: Any) -> bool:
    """Tell whether the object saves or loads by other code than that of Keras."""
    methods = [getattr(obj, f"{verb}_own_variables", None) for verb in ("save", "load")]
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in methods}
    return all(methods) and packages != {"keras"}


def store_of(obj: Any) -> dict[str, Any]:
    store: dict[str, Any] = {}
    obj.save_own_variables(store)
    return store


def plain_order(obj: Any, own: Sequence[Any]) -> list[Any] | None:
    """Return the variables in the order of the store, if loading it does nothing but fill them."""
    if has_custom_methods(obj):
        return None
    stored = list(_store_if_any(obj).values())
    return stored if set(map(id, stored)) == set(map(id, own)) else None


def part_of(obj: Any) -> dict[str, Adapted]:
    """Return the child that holds the store. Keras's own methods store only what we save anyway."""
    return {NAME: Adapted(Part(obj), _STORE)} if has_custom_methods(obj) else {}


def copies_in_store(obj: Any) -> dict[str, Adapted]:
    """Return the entries that are just variables, by path. A file without a store loses none."""
    store = _store_if_any(obj) if has_custom_methods(obj) else {}
    variables = {key: each for key, each in store.items() if isinstance(each, keras.Variable)}
    return {f"{NAME}/{key}": Adapted(each, _COPY) for key, each in variables.items()}


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    """Keras's stores give back a numpy array, whatever was put in."""
    is_tensor = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value)


class _CopyAdapter(VariableAdapter):
    """A second path to the variable itself would keep it from being excluded by its own."""

    has_identity = False


class _CheckAdapter(_CopyAdapter):
    """It lets `check` see a value that does not fit, though the layer's method does the loading."""

    def with_value(self, obj: Any, value: Any) -> Any:
        return obj


_COPY, _CHECK = _CopyAdapter(), _CheckAdapter()


class _StoreAdapter(Adapter):
    has_identity = False

    def children(self, obj: Any) -> Mapping[Any, Any]:
        try:
            store = store_of(obj.owner)
        except Exception:
            # A restore lists children too, and a fresh object may have nothing to store yet. A save
            # goes on to ask this child for its value, and so meets the error again.
            return {_UNLISTED: StatePart(lambda: store_of(obj.owner), obj.owner.load_own_variables)}
        return {
            key: Adapted(each, _COPY)
            if isinstance(each, keras.Variable)
            else Adapted(_as_array(each))
            for key, each in store.items()
        }

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter | Translation:
        live, nodes = _store_if_any(obj.owner), saved.children
        places = {key: Adapted(None) for key, node in nodes.items() if node.has_values}
        for key, each in live.items():
            if key in nodes and isinstance(each, keras.Variable):
                places[key] = Adapted(each, _COPY)
        return _FromOurSave(places, list(nodes)).translation(obj.owner, {}, saved)


_STORE = _StoreAdapter()


class _Loader(Adapter):
    has_identity = False
    loads_itself = True

    def __init__(self, children: Mapping[str, Any], keys: Sequence[str]) -> None:
        self._children, self._keys = children, keys

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return self._children

    def translation(
        self, owner: Any, nodes: Mapping[str, SavedNode], store: SavedNode
    ) -> Translation:
        """The child that stands for a store that cannot be listed yet is restored with the rest."""
        if _UNLISTED not in self._children and not _store_if_any(owner):
            self._children = {**self._children, _UNLISTED: StatePart(dict, dict)}
            nodes = {**nodes, _UNLISTED: store}
        return Translation(self, nodes)

    def snapshot(self, obj: Any) -> Undo:
        return snapshot(obj.owner)

    def _store(self, owner: Any, saved: SavedValues) -> dict[str, Any]:
        """The object expects every key, so it is given its own value for one that is left out."""
        store = {key: _as_array(make(None)) for key, make in saved.values.items()}
        left_out = [key for key in self._keys if key not in store]
        live = _store_if_any(owner) if left_out else {}
        return store | {key: _as_array(live[key]) for key in left_out if key in live}


def _store_if_any(obj: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        return store_of(obj)
    return {}


class _FromOurSave(_Loader):
    """Our saves have each variable as it was. So the method runs only for the rest of the state."""

    def load(self, obj: Any, saved: SavedValues) -> tuple[Sequence[str], Sequence[str]]:
        owner = obj.owner
        store = self._store(owner, saved)
        put_back = variable_keeper(owner.variables)
        owner.load_own_variables(store)
        put_back()
        return [], []


class FromKerasFile(_Loader):
    """A file of Keras has nothing but the store, so the method fills the object's variables too."""

    def __init__(
        self, obj: Any, children: Mapping[str, Any], store: SavedNode, filled_by_us: Container[int]
    ) -> None:
        """`filled_by_us` has the `id`s of the variables that are restored one by one."""
        saved = store.children
        variables = {
            n: each.obj if isinstance(each, Adapted) else each for n, each in children.items()
        }
        keys_of_variables = _keys_of_variables(obj, variables, saved)
        # Other code than that of Keras may store a variable in any shape.
        as_they_are = {} if has_custom_methods(obj) else keys_of_variables
        #: The variables whose entries must fit them, to be listed beside this loader.
        self.checks = {
            name: (Adapted(variables[name], _CHECK), saved[key])
            for name, key in as_they_are.items()
            if isinstance(variables[name], keras.Variable)
        }
        taken = set(as_they_are.values())
        places = {key: Adapted(None) for key in saved if key not in taken}
        super().__init__(places | dict(children), list(saved))
        self._variables, self._filled_by_us = variables, filled_by_us
        self._keys_of_variables = keys_of_variables
        # A variable with no entry of its own, such as a factor of LoRA, depends on the whole store.
        self._dependent = [name for name in variables if name not in keys_of_variables]
        self._nodes = dict.fromkeys(self._dependent, store)
        self._nodes |= {name: saved[key] for name, key in keys_of_variables.items()}

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter | Translation:
        return self.translation(obj.owner, self._nodes, saved)

    def load(self, obj: Any, saved: SavedValues) -> tuple[Sequence[str], Sequence[str]]:
        kept = [name for name in self._variables if name.replace("/", ".") in saved.kept]
        for name, key in self._keys_of_variables.items():
            if key not in saved.values:
                is_derived = not isinstance(_store_if_any(obj.owner).get(key), keras.Variable)
                kept += [name, *(self._dependent if is_derived else ())]
        others = [each for each in obj.owner.variables if id(each) in self._filled_by_us]
        put_back = variable_keeper([*others, *(self._variables[name] for name in kept)])
        obj.owner.load_own_variables(self._store(obj.owner, saved))
        put_back()
        return [], []


def _keys_of_variables(
    obj: Any, variables: Mapping[str, Any], saved: Container[str]
) -> dict[str, str]:
    """Return the key in the store of each variable that is known to have one, by its name.

    Only the status, `exclude` and `on_mismatch` go by this. The object's method decides the rest.
    """
    names, live = {id(each): name for name, each in variables.items()}, _store_if_any(obj)
    found = {name: name for name in variables if name in saved}
    found |= {names[id(each)]: key for key, each in live.items() if id(each) in names}
    if getattr(obj, "lora_enabled", False):  # The first entry is the weight with its update.
        found |= {name: "0" for name in ("kernel", "embeddings") if name in variables}
    return {name: key for name, key in found.items() if key in saved}
