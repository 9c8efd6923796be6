"""Telling state from configuration: data on a `Trackable` is state once it has changed."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from checkpoint.graph.live.contents import CONTAINERS, Contents, is_number
from trackable import Trackable
from trackable.base import stored_child
from trackable.first_values import (
    FirstValues,
    Mark,
    Restored,
    Snapshot,
    first_items,
    items_of,
    record_of,
    snapshot_of,
)
from trackable.watchers import unwrap

# Of a copy that was made without its record, any data may be state.
_UNKNOWN = FirstValues()
_UNKNOWN.default = Mark.UNKNOWN


class Changes:
    """Finds the changed children of each `Trackable`, and of the containers that it holds."""

    def __init__(self) -> None:
        self._first_items: dict[int, FirstValues] = {}  # By the `id` of a container.
        # By the `id` of an object that builds variables or layers on first use, the names of the
        # tensors that it has made too. It must still build itself after a restore.
        self.made_with_objects: dict[int, list[str]] = {}

    def of_trackable(
        self, obj: Trackable, children: Mapping[Any, Any], contents: Contents
    ) -> dict[Any, Any]:
        """Return the first value of each child that has changed."""
        record = record_of(obj)
        record = _UNKNOWN if record is None else record
        suspects = {
            name: value
            for name, value in children.items()
            if not isinstance(value, Trackable) and record[name] is not value
            if not (record[name] is Mark.OTHER and contents.adapter_of(type(value)))
            if not (record.is_open and name not in record) and _is_own(obj, name, value, record)
        }
        changed = self._among(suspects, record, contents) if suspects else {}
        made = [name for name in changed if contents.has_tensors(suspects[name])]
        if made and _has_gained_objects(children, record, contents):
            self.made_with_objects[id(obj)] = made
        elif made:
            # A flag that has been raised may be all that keeps the object from making them again.
            raised = (n for n, value in suspects.items() if value is True and _was_down(record[n]))
            changed |= dict.fromkeys(raised, Mark.UNKNOWN)
        return changed

    def of_container(
        self, obj: Any, children: Mapping[Any, Any], contents: Contents
    ) -> dict[Any, Any]:
        record = self._first_items.get(id(obj))
        if record is None:
            return {}
        items = {key: item for key, item in children.items() if not isinstance(item, Trackable)}
        return self._among(items, record, contents)

    def _among(
        self, children: Mapping[Any, Any], record: FirstValues, contents: Contents
    ) -> dict[Any, Any]:
        changed = {}
        for name, value in children.items():
            value, first = unwrap(value), _unwrapped(record[name])
            is_container = isinstance(value, CONTAINERS)
            if is_container and first is record[name] and _is_same_container(first, value):
                continue
            if contents.is_data(value) and (
                first is not record[name] or _differs(first, value, contents)
            ):
                changed[name] = first
            elif is_container:
                self._first_items.setdefault(id(value), _first_items_in(first))
        return changed


def _differs(first: Any, value: Any, contents: Contents) -> bool:
    had_values = is_number(first) or isinstance(first, Snapshot | FirstValues)
    if isinstance(value, CONTAINERS):
        if isinstance(first, FirstValues):  # While its keys stay, each item is judged alone.
            return first.keys() != items_of(value).keys()
        return had_values or contents.has_only_data(value)
    if contents.has_tensors(value):
        return first is not Mark.OTHER
    if is_number(value) and is_number(first):
        return bool(value != first and (value == value or first == first))
    # A text or a flag counts only where it has taken the place of something that does.
    return had_values or is_number(value)


def _is_own(obj: Trackable, name: Any, value: Any, record: FirstValues) -> bool:
    """Tell whether a child is an attribute, and more than its class would give anyway."""
    if not isinstance(name, str) or stored_child(obj, name) is not value:
        return False
    if name in record:
        return True
    inherited = getattr(type(obj), name, Mark.ABSENT)
    if isinstance(inherited, functools.cached_property):
        return not is_number(value)
    return not (is_number(inherited) and is_number(value) and inherited == value)


def _has_gained_objects(
    children: Mapping[Any, Any], record: FirstValues, contents: Contents
) -> bool:
    for name, value in children.items():
        value, first = unwrap(value), record[name]
        if first is Mark.OTHER or contents.is_data(value) or not contents.has_tensors(value):
            continue
        if not (isinstance(first, FirstValues) and isinstance(value, CONTAINERS)):
            return first is not Mark.UNKNOWN
        if _has_gained_objects(items_of(value), first, contents):
            return True
    return False


def _was_down(first: Any) -> bool:
    return first is False or first is None or isinstance(first, Mark)


def _unwrapped(first: Any) -> Any:
    return first.first if isinstance(first, Restored) else first


def _is_same_container(first: Any, value: Any) -> bool:
    return isinstance(first, Snapshot) and first == snapshot_of(value)


def _first_items_in(first: Any) -> FirstValues:
    if isinstance(first, FirstValues):
        return first
    if isinstance(first, Snapshot):
        return first_items(first.value())
    return _UNKNOWN if first is Mark.UNKNOWN else FirstValues()
