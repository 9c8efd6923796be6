"""Deciding which of an object's children are nodes, and the adapter of each."""

from __future__ import annotations

import collections
import copy
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from checkpoint.graph.live import builtin
from checkpoint.graph.live.builtin import Mode, Refusal
from checkpoint.protocol.adapter import Adapted, Adapter, Kind
from checkpoint.protocol.registry import UNSAVABLE, by_class_name, registered_adapter
from checkpoint.values.config_types import atom_of, record_of
from checkpoint.values.traits import SURVEY
from trackable import Trackable
from trackable.base import Untracked
from trackable.watchers import unwrap

PLAIN_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
PLAIN_CONTAINERS = frozenset(
    {list, tuple, dict, set, frozenset, collections.deque}
    | {collections.OrderedDict, collections.Counter, collections.defaultdict}
)
CONTAINERS = (list, tuple, dict, collections.deque, set, frozenset)
_GROWING = PLAIN_CONTAINERS - {tuple, set, frozenset}
_NODE_TYPES = (list, dict, collections.OrderedDict)

Child = tuple[str, Any, Adapter]


class Handed(NamedTuple):
    """A value given to `Checkpoint` itself. It is saved even if plain, or else it is refused."""

    value: Any


class Lister:
    """Lists children for one pass over objects that do not change meanwhile."""

    # A state dict has a view of a tied weight under each of its names. They are saved as one.
    joins_views = True

    def __init__(self, itemized: dict[int, Any] | None = None) -> None:
        # By `id`, the plain containers that a restore has found to be saved item by item.
        self.itemized = {} if itemized is None else itemized
        self._by_type: dict[type, Adapter | None] = {}
        self._settled: dict[type, Adapter] = {}  # The types whose values need no closer look.
        self._holds: dict[tuple[int, str], tuple[object, bool]] = {}
        # (parent, name, value) of what was no node, but may hide state or was meant to be saved.
        self.opaque: list[tuple[Any, str, Any]] = []
        self.dropped: list[tuple[Any, str, Any]] = []
        self.numbers: list[tuple[Any, str, Any]] = []  # And lists and dicts, on a `Trackable`.

    def children(self, obj: Any, adapter: Adapter) -> list[Child]:
        mode: Mode = "warn" if adapter.warns_of_plain_values else "ignore"
        if adapter.keeps_plain_values:
            mode = "keep"
        listed = []
        settled, candidates = self._settled, adapter.children(obj)
        for name, value in candidates.items():
            found = settled.get(type(value))
            if found is None:
                if mode == "ignore" and (type(value) in PLAIN_SCALARS or is_number(value)):
                    # An object with hooks may well save its numbers through those.
                    if is_number(value) and _is_trackable_without_hooks(adapter):
                        self.numbers.append((obj, name, value))
                    continue
                if type(value) in _GROWING and _is_trackable_without_hooks(adapter):
                    self.numbers.append((obj, name, value))
                value, found = self.classify(value, mode)
                # An empty tuple is no node, but a form records it under the name of its key.
                if found is None and mode == "keep" and _is_spelled_alike(name, candidates):
                    found = builtin.PLAIN_VALUE
                if found is None:
                    if not _is_plain_scalar(self, value):
                        self.opaque.append((obj, str(name), value))
                    if mode == "warn" and not _holds_nothing(value):
                        self.dropped.append((obj, str(name), value))
                    continue
            elif found is builtin.TRACKABLE and "_serialize_to_tensors" in value.__dict__:
                found = builtin.HOOKED
            if type(name) is not str:
                if isinstance(obj, dict) and not self._may_be_key(name, value, candidates):
                    found = _refusal_of_key(name, candidates)
                name = str.__str__(name) if isinstance(name, str) else str(name)
            listed.append((name, value, found))
        if type(obj) not in PLAIN_CONTAINERS and adapter.is_container:
            self.opaque += [(obj, *item) for item in getattr(obj, "__dict__", {}).items()]
        if mode == "keep" and (whole := SURVEY.get().whole):
            listed = [(n, v, builtin.PLAIN_VALUE if id(v) in whole else a) for n, v, a in listed]
        is_data = mode == "keep" and isinstance(obj, dict)
        return _with_views_joined(listed) if is_data and self.joins_views else listed

    def _may_be_key(self, key: object, value: Any, siblings: Any) -> bool:
        # TensorFlow takes strings only. Pytrees, which it cannot express, also have numbers.
        return isinstance(key, str) or (
            type(key) is int and str(key) not in siblings and not self.has_trackables(value)
        )

    def classify(self, value: Any, mode: Mode) -> tuple[Any, Adapter | None]:
        """Return the object behind `value`, and its adapter if it is a node."""
        handed = type(value) is Handed
        if handed:
            value, mode = value.value, "keep"
        if type(value) is Adapted:
            return self._adapted(value)
        value = unwrap(value)
        found = self.adapter_of(type(value))
        if found is not None and found.is_wrapper:
            return self.classify(found.inner(value), mode)
        if found is builtin.ARRAY:
            return value, found if value.flags.writeable else builtin.READ_ONLY_ARRAY
        if found is builtin.TRACKABLE and "_serialize_to_tensors" in value.__dict__:
            return value, builtin.HOOKED
        if found is not None or type(value) is Untracked:
            return value, found
        if isinstance(value, CONTAINERS):
            if handed and self.has_trackables(value):
                mode = "warn"  # TensorFlow can express this, so the file must be TensorFlow's.
            found = self._container_adapter(value, mode)
            if found is None and handed and type(value) is tuple:
                return value, builtin.PLAIN_VALUE
            if found is not None or not (handed or isinstance(value, set | frozenset)):
                return value, found
        if mode != "keep" and not handed:
            return value, None
        if _is_plain_scalar(self, value):
            return value, builtin.PLAIN_VALUE
        if record_of(type(value)):
            is_plain = id(value) not in self.itemized and not self.holds(value, _is_not_plain)
            found = builtin.plain_adapter(value) if is_plain else None
            return value, found or builtin.container_adapter(value, "keep")
        return value, Refusal(_why_unsavable(value))

    def _adapted(self, child: Adapted) -> tuple[Any, Adapter | None]:
        obj, adapter = child.obj, child.adapter
        if adapter is None:
            obj, adapter = self.classify(Handed(obj), "keep")
        if adapter is not None and child.stands_for is not None:
            adapter = copy.copy(adapter)
            adapter.stands_for, adapter.has_identity = child.stands_for, False
        return obj, adapter

    def adapter_of(self, cls: type) -> Adapter | None:
        """Return the adapter of a class, or None for containers, plain values and unknown types."""
        if cls not in self._by_type:
            found = None
            if cls not in PLAIN_SCALARS and cls not in PLAIN_CONTAINERS:
                found = registered_adapter(cls)
                if found is None and issubclass(cls, Trackable):
                    found = builtin.trackable_adapter(cls)
                elif found is None and issubclass(cls, np.ndarray):
                    found = builtin.ARRAY
            self._by_type[cls] = found
            if not (found is None or found is builtin.ARRAY or found.is_wrapper):
                self._settled[cls] = found
        return self._by_type[cls]

    def _container_adapter(self, value: Any, mode: Mode) -> Adapter | None:
        if mode == "keep" and id(value) not in self.itemized and self.is_plain(value):
            like_a_node = isinstance(value, tuple) or type(value) in _NODE_TYPES
            if not like_a_node or self.has_plain_values(value):
                return builtin.plain_adapter(value)
        if isinstance(value, set | frozenset):
            return None
        if isinstance(value, tuple):
            is_node = self.holds(value, _makes_a_tuple_a_node) or (mode == "keep" and value)
            return builtin.TUPLES[mode] if is_node else None
        if mode == "keep" or _is_always_a_node(value) or self.holds(value, _has_adapter):
            return builtin.container_adapter(value, mode)
        return None

    def holds(self, value: Any, test: Callable[[Lister, Any], bool]) -> bool:
        """Tell whether `value`, or anything nested in its containers, passes `test`."""
        known, name = self._holds, test.__name__
        # A record is opened only as data. Elsewhere it is configuration, as in TensorFlow.
        opens_records = test in (_is_not_plain, _is_not_data)
        seen: dict[int, object] = {}
        trail: list[tuple[object, Iterator[Any]]] = [(None, iter([value]))]
        while trail:
            for item in map(unwrap, trail[-1][1]):
                answer = known.get((id(item), name))
                if test(self, item) or (answer and answer[1]):
                    known.update({(id(c), name): (c, True) for c, _ in trail[1:]})
                    return True
                is_container = isinstance(item, CONTAINERS) and not self.adapter_of(type(item))
                record = record_of(type(item)) if opens_records and not is_container else None
                if (is_container or record) and not answer and id(item) not in seen:
                    seen[id(item)] = item
                    held = record.fields(item) if record else item
                    trail.append((item, iter(held.values() if isinstance(held, dict) else held)))
                    break
            else:
                trail.pop()
        known.update({(identity, name): (c, False) for identity, c in seen.items()})
        return False

    def is_plain(self, value: Any) -> bool:
        """Tell whether a container is data, to be saved whole because it may change its length."""
        if not self.holds(value, _is_not_plain):
            return True
        # A list of records, such as a history, may have numpy arrays among its numbers.
        is_list = isinstance(value, list | collections.deque)
        return is_list and not self.holds(value, _is_not_data) and self.has_plain_values(value)

    def has_plain_values(self, value: Any) -> bool:
        return self.holds(value, _is_plain_scalar_or_record)

    def has_only_data(self, value: Any) -> bool:
        """Tell whether there are tensors or plain values in `value`, and no objects."""
        return self.holds(value, _is_value) and not self.holds(value, _is_object)

    def has_objects(self, value: Any) -> bool:
        return self.holds(value, _is_object)

    def has_trackables(self, value: Any) -> bool:
        return self.holds(value, _is_trackable)

    def slot_adapter(self, slot: Any) -> Adapter:
        found = self.classify(slot, "ignore")[1]
        return found if found and found.value_kind is Kind.TENSOR else builtin.PLAIN_SLOT


class RememberingLister(Lister):
    """Asks each object for its children only once, however many passes a call makes."""

    joins_views = False  # A restore checks that the values for overlapping targets agree.

    def __init__(self, itemized: dict[int, Any] | None = None) -> None:
        super().__init__(itemized)
        # Each entry keeps its object and its adapter alive, so that the two `id`s stay theirs.
        self._listed: dict[tuple[int, int], tuple[Any, Adapter, list[Child]]] = {}

    def children(self, obj: Any, adapter: Adapter) -> list[Child]:
        entry = self._listed.get(key := (id(obj), id(adapter)))
        if entry is None:
            entry = self._listed[key] = obj, adapter, super().children(obj, adapter)
        return list(map(self._as_itemized, entry[2])) if self.itemized else entry[2]

    def _as_itemized(self, child: Child) -> Child:
        name, value, adapter = child
        if id(value) in self.itemized and adapter.is_plain:
            return name, value, builtin.container_adapter(value, "keep")
        return child


def _is_spelled_alike(key: object, siblings: Any) -> bool:
    return type(key) is int and str(key) in siblings


def _refusal_of_key(key: object, siblings: Any) -> Refusal:
    cause = f", when {str(key)!r} is a key too" if _is_spelled_alike(key, siblings) else ""
    return Refusal(f"a dict key that leads to state must be a string, not {key!r}{cause}")


def _why_unsavable(value: Any) -> str:
    if isinstance(value, set | frozenset):
        return "a set has no order to save its items in; use a list"
    known = by_class_name(UNSAVABLE, type(value))
    return (
        f"{type(value).__name__} has no saved form: expected a Trackable, an array, plain data or "
        f"a type with an adapter{f'. {known.advice}' if known and known.advice else ''}"
    )


def _with_views_joined(children: list[Child]) -> list[Child]:
    first: dict[object, Any] = {}

    def first_view(obj: Any, adapter: Any) -> Any:
        is_tensor = adapter.value_kind is Kind.TENSOR
        return first.setdefault(adapter.view_identity(obj), obj) if is_tensor else obj

    return [(name, first_view(obj, adapter), adapter) for name, obj, adapter in children]


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


def _is_trackable_without_hooks(adapter: Adapter) -> bool:
    return adapter.is_trackable and adapter.value_kind is Kind.NONE


def _is_always_a_node(value: Any) -> bool:
    return isinstance(value, list) or type(value) in _NODE_TYPES


def _is_trackable(_: Lister, value: Any) -> bool:
    return isinstance(value, Trackable)


def _is_object(lister: Lister, value: Any) -> bool:
    adapter = lister.adapter_of(type(value))
    is_tensor = adapter is not None and adapter.value_kind is Kind.TENSOR
    return isinstance(value, Trackable) or not (adapter is None or is_tensor)


def _is_value(lister: Lister, value: Any) -> bool:
    return _has_adapter(lister, value) or _is_plain_scalar_or_record(lister, value)


def _has_adapter(lister: Lister, value: Any) -> bool:
    return lister.adapter_of(type(value)) is not None


def _makes_a_tuple_a_node(lister: Lister, value: Any) -> bool:
    return _is_always_a_node(value) or type(value) is Untracked or _has_adapter(lister, value)


def _is_plain_scalar(lister: Lister, value: Any) -> bool:
    if type(value) in PLAIN_SCALARS or isinstance(value, np.generic):
        return True
    is_atom = isinstance(value, enum.Enum) or atom_of(type(value)) is not None
    return is_atom and not _has_adapter(lister, value)


def _is_plain_scalar_or_record(lister: Lister, value: Any) -> bool:
    is_record = record_of(type(value)) is not None and not _has_adapter(lister, value)
    return is_record or _is_plain_scalar(lister, value)


def _is_not_plain(lister: Lister, value: Any) -> bool:
    if type(value) in PLAIN_CONTAINERS or _is_plain_scalar_or_record(lister, value):
        return False
    return not isinstance(value, tuple) or _has_adapter(lister, value)


def _is_not_data(lister: Lister, value: Any) -> bool:
    return type(value) is not np.ndarray and _is_not_plain(lister, value)


def _holds_nothing(value: Any) -> bool:
    is_empty = isinstance(value, CONTAINERS) and not value
    return value is None or is_empty or callable(value) or type(value) is Untracked
