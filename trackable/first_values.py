"""What an object's attributes were when its constructor returned. A later change is state.

The record lies beside the object and not in it, so that `vars(obj)` has only the user's attributes.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import io
import pathlib
import pickle
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# A copy or a pickle of an object carries the record under this key of its instance dict.
KEY = "_trackable:first"

_SCALARS = (type(None), int, float, complex, str, bytes, np.generic)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_PARTS = (*_CONTAINERS, np.generic, np.dtype, enum.Enum, pathlib.PurePath, datetime.date, range)
_MAKERS = (type, types.BuiltinFunctionType)  # Pickle rebuilds those parts by calling these.
_MAX_DEPTH = 50


class Mark(enum.Enum):
    ABSENT = enum.auto()  # There was no such attribute.
    OTHER = enum.auto()  # It was a tensor or an object.
    UNKNOWN = enum.auto()  # Nobody saw what it was.


class Snapshot(NamedTuple):
    """A container of plain data. Pickle copies and compares one faster than Python code can."""

    data: bytes  # These never come from a checkpoint.

    def value(self) -> Any:
        return pickle.loads(self.data)


class Restored(NamedTuple):
    """The attribute was state in a save, so it stays state even while it equals `first`."""

    first: Any


class FirstValues(dict[Any, Any]):
    """By name or key: a scalar, an empty container, a `Snapshot`, a `Mark`, or one of these."""

    default = Mark.ABSENT
    is_open = False  # The constructor is still running.

    def __missing__(self, name: Any) -> Any:
        return self.default


_records: dict[int, tuple[FirstValues, weakref.ref[Any]]] = {}


def record_of(owner: object) -> FirstValues | None:
    entry = _records.get(id(owner))
    return entry[0] if entry else owner.__dict__.get(KEY)


def new_record(owner: object, default: Mark = Mark.ABSENT) -> FirstValues:
    record = FirstValues()
    if default is not Mark.ABSENT:
        record.default = default
    try:
        # A callback written in Python would swallow a Ctrl-C that came while it ran.
        forget = functools.partial(_records.pop, id(owner))
        _records[id(owner)] = record, weakref.ref(owner, forget)
    except TypeError:  # It is also a tuple.
        owner.__dict__[KEY] = record
    return record


def first_value(value: Any, seen: dict[int, Any] | None = None, depth: int = 0) -> Any:
    """Return what stands for `value` in a record. It keeps no tensor and no object alive."""
    if isinstance(value, _SCALARS):
        return value
    if not isinstance(value, _CONTAINERS) or depth > _MAX_DEPTH:
        return Mark.OTHER
    if not value:
        return copy.copy(value)
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = Mark.OTHER  # It may hold itself.
        seen[id(value)] = snapshot_of(value) or first_items(value, seen, depth)
    return seen[id(value)]


def first_items(container: Any, seen: dict[int, Any] | None = None, depth: int = 0) -> FirstValues:
    items = items_of(container).items()
    return FirstValues({key: first_value(item, seen, depth + 1) for key, item in items})


def items_of(container: Any) -> Mapping[Any, Any]:
    """A named tuple has each item under its position and under its name."""
    if isinstance(container, dict):
        return container
    fields = zip(getattr(container, "_fields", ()), container, strict=False)
    return dict([*enumerate(container), *fields])


def is_plain(first: Any) -> bool:
    """Tell whether `first` stands for a scalar, or a container that has only plain data."""
    return isinstance(first, (*_SCALARS, Snapshot))


def snapshot_of(container: Any) -> Snapshot | None:
    """Return None unless all in `container` is plain data."""
    pickler = _PlainPickler(buffer := io.BytesIO())
    pickler.fast = True  # Otherwise equal data would differ by which of its strings are shared.
    try:
        pickler.dump(container)
    except Exception:
        return None
    return Snapshot(buffer.getvalue())


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Pickle calls this for all but its builtin types."""
        is_part = isinstance(obj, _PARTS) or dataclasses.is_dataclass(obj)
        if isinstance(obj, _MAKERS) or (is_part and not hasattr(obj, "_trackable_children")):
            return NotImplemented
        raise TypeError("not plain data")
