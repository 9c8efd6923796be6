"""Deciding which of an object's children are nodes, and the adapter of each."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from checkpoint.graph.live import builtin
from checkpoint.graph.live.builtin import Mode, Refusal
from checkpoint.graph.live.changes import Changes
from checkpoint.graph.live.contents import (
    CONTAINERS,
    NODE_TYPES,
    PLAIN_CONTAINERS,
    PLAIN_SCALARS,
    Contents,
    has_adapter,
    is_always_a_node,
    is_number,
    is_plain_scalar,
    makes_a_tuple_a_node,
)
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.protocol.adapter import Adapted, Adapter, Kind
from checkpoint.protocol.registry import UNSAVABLE, by_class_name
from checkpoint.support.phrases import is_spellable_integer, spelled
from checkpoint.values.config_types import record_of
from checkpoint.values.traits import SURVEY
from trackable.base import Untracked
from trackable.first_values import Mark
from trackable.watchers import unwrap

Child = tuple[str, Any, Adapter]


class Handed(NamedTuple):
    """A value given to `Checkpoint` itself. It is saved even if plain, or else it is refused."""

    value: Any


class Lister(Contents):
    """Lists children for one pass over objects that do not change meanwhile."""

    # A state dict has a view of a tied weight under each of its names. They are saved as one.
    joins_views = True

    def __init__(self, itemized: dict[int, Any] | None = None) -> None:
        super().__init__()
        # By `id`, the plain containers that a restore has found to be saved item by item.
        self.itemized = {} if itemized is None else itemized
        # (parent, name, value) of what was no node, but may hide state.
        self.opaque: list[tuple[Any, str, Any]] = []
        # By the parent's `id` and then by name, the first value of each child that is saved only
        # because it has changed. Plain data beside a handed `Trackable` is among them too.
        self.changed: dict[int, dict[str, Any]] = {}
        self.changes = Changes()

    def children(self, obj: Any, adapter: Adapter) -> list[Child]:
        mode: Mode = "mixed" if adapter.is_mixed else "ignore"
        if adapter.keeps_plain_values:
            mode = "keep"
        listed = []
        settled, candidates = self._settled, adapter.children(obj)
        # Most objects hold only variables and layers, which is quick to see.
        may_hold_data = not self._trackable_types.issuperset(map(type, candidates.values()))
        if may_hold_data and (changed := self._changed_among(candidates, obj, adapter, mode)):
            self.changed[id(obj)] = {spelled(name): first for name, first in changed.items()}
            candidates = {n: Handed(c) if n in changed else c for n, c in candidates.items()}
        for name, value in candidates.items():
            found = settled.get(type(value))
            if found is None:
                if mode == "ignore" and (type(value) in PLAIN_SCALARS or is_number(value)):
                    continue
                value, found = self.classify(value, mode)
                # An empty tuple is no node, but a form records it under the name of its key.
                if found is None and mode == "keep" and _is_spelled_alike(name, candidates):
                    found = builtin.PLAIN_VALUE
                if found is None:
                    if not is_plain_scalar(self, value):
                        self.opaque.append((obj, spelled(name), value))
                    continue
            elif found is builtin.TRACKABLE and "_serialize_to_tensors" in value.__dict__:
                found = builtin.HOOKED
            if type(name) is not str:
                if isinstance(obj, dict) and not self._may_be_key(name, value, candidates):
                    found = _refusal_of_key(name, candidates)
                name = str.__str__(name) if isinstance(name, str) else spelled(name)
            listed.append((name, value, found))
        if type(obj) not in PLAIN_CONTAINERS and adapter.is_container:
            self.opaque += [(obj, *item) for item in getattr(obj, "__dict__", {}).items()]
        if mode == "keep" and (whole := SURVEY.get().whole):
            listed = [(n, v, builtin.PLAIN_VALUE if id(v) in whole else a) for n, v, a in listed]
        is_data = mode == "keep" and isinstance(obj, dict)
        return _with_views_joined(listed) if is_data and self.joins_views else listed

    def _changed_among(
        self, children: Mapping[Any, Any], obj: Any, adapter: Adapter, mode: Mode
    ) -> dict[Any, Any]:
        if adapter.is_trackable:
            # An object with hooks or a saver may well save its numbers through those.
            has_own_way = adapter.value_kind is not Kind.NONE or (
                SAVERS and registered_saver_of(obj)
            )
            return {} if has_own_way else self.changes.of_trackable(obj, children, self)
        if mode == "mixed":
            return {key: Mark.UNKNOWN for key, item in children.items() if self._is_extra(item)}
        is_configuration = adapter.is_container and mode == "ignore"
        return self.changes.of_container(obj, children, self) if is_configuration else {}

    def _is_extra(self, item: Any) -> bool:
        """Tell whether a handed item means something, although TensorFlow would leave it out."""
        item = unwrap(item)
        if _holds_nothing(item) or has_adapter(self, item):
            return False
        if isinstance(item, CONTAINERS):
            return self.is_plain(item) and self.has_plain_values(item)
        return True

    def lasting_children(self, root: Any) -> dict[str, Any]:
        """Return a root's children, but not the data that is saved only since it has changed."""
        root, adapter = self.classify(Handed(root), "keep")
        listed = self.children(root, adapter) if adapter else []
        changed = self.changed.get(id(root), ())
        return {name: child for name, child, _ in listed if name not in changed}

    def _may_be_key(self, key: object, value: Any, siblings: Any) -> bool:
        # TensorFlow takes strings only. Pytrees, which it cannot express, also have numbers.
        return isinstance(key, str) or (
            is_spellable_integer(key)
            and str(key) not in siblings
            and not self.has_trackables(value)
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
                mode = "mixed"
            found = self._container_adapter(value, mode)
            if found is None and handed and type(value) is tuple:
                return value, builtin.PLAIN_VALUE
            if found is not None or not (handed or isinstance(value, set | frozenset)):
                return value, found
        if mode != "keep" and not handed:
            return value, None
        if is_plain_scalar(self, value):
            return value, builtin.PLAIN_VALUE
        if record_of(type(value)):
            is_plain = id(value) not in self.itemized and self.is_all_plain(value)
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

    def _container_adapter(self, value: Any, mode: Mode) -> Adapter | None:
        if mode == "keep" and id(value) not in self.itemized and self.is_plain(value):
            like_a_node = isinstance(value, tuple) or type(value) in NODE_TYPES
            if not like_a_node or self.has_plain_values(value):
                return builtin.plain_adapter(value)
        if isinstance(value, set | frozenset):
            return None
        if isinstance(value, tuple):
            is_node = self.holds(value, makes_a_tuple_a_node) or (mode == "keep" and value)
            return builtin.TUPLES[mode] if is_node else None
        if mode == "keep" or is_always_a_node(value) or self.holds(value, has_adapter):
            return builtin.container_adapter(value, mode)
        return None

    def common_slot_adapter(self, slots: list[Any]) -> Adapter | None:
        """Return what `slot_adapter` gives for each of them, if their type alone decides that."""
        found = self.slot_adapter(slots[0])
        is_settled = found is self._settled.get(type(slots[0])) and found.has_identity
        return found if is_settled and len(set(map(type, slots))) == 1 else None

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
    return is_spellable_integer(key) and str(key) in siblings


def _refusal_of_key(key: object, siblings: Any) -> Refusal:
    cause = f", when {str(key)!r} is a key too" if _is_spelled_alike(key, siblings) else ""
    found = spelled(key, repr)
    return Refusal(f"a dict key that leads to state must be a string, not {found}{cause}")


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


def _holds_nothing(value: Any) -> bool:
    is_empty = isinstance(value, CONTAINERS) and not value
    return (
        value is None
        or is_empty
        or (callable(value) and not record_of(type(value)))
        or type(value) is Untracked
    )
