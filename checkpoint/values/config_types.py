"""The types that configuration is made of. They are known by name, so none has to be imported.

A file never chooses a class. An atom is rebuilt from the table here, and a record as a copy of a
live one. These are Python's own types, and `checkpoint.adapters` adds those of other libraries.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import datetime
import functools
import importlib
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import attrs

from checkpoint.protocol.registry import by_class_name, load_builtin
from checkpoint.values.other_arrays import dtype_data, dtype_from

T = TypeVar("T")


class Atom(NamedTuple):
    """An immutable value that is saved as a little plain data."""

    tag: str
    to_data: Callable[[Any], Any]
    from_data: Callable[[Any, Any], Any]  # Takes the data, and the live value there or None.
    # If it is a framework's type, `load` rebuilds it only when it gives that framework's tensors.
    framework: str | None = None


def _path(text: str, like: Any) -> Any:
    return type(like)(text) if isinstance(like, pathlib.PurePath) else pathlib.Path(text)


def _iso(kind: Any) -> Atom:
    return Atom(kind.__name__, kind.isoformat, lambda text, _: kind.fromisoformat(text))


def time_zone(name: str) -> datetime.tzinfo | None:
    """Return a zone of this machine's database. The name comes from a file, so it is looked up."""
    import zoneinfo

    return zoneinfo.ZoneInfo(name) if name in _zone_names() else None


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _made_by(module: str, name: str, *kinds: type) -> Callable[[Any, Any], Any]:
    """Most programs never need these modules, so they are imported late."""

    def from_data(data: Any, _: Any) -> Any:
        make = getattr(importlib.import_module(module), name)
        with contextlib.suppress(ArithmeticError):
            if tuple(map(type, data)) == kinds:
                return make(*data)
        raise ValueError(f"{data!r:.60} is no {name}")

    return from_data


ATOMS = {
    "pathlib.PurePath": Atom("Path", lambda path: path.as_posix(), _path),
    "pathlib.Path": Atom("Path", lambda path: path.as_posix(), _path),  # On Windows too.
    "pathlib.PureWindowsPath": Atom(
        "WindowsPath",
        lambda path: path.as_posix(),
        lambda text, like: _path(text, pathlib.PureWindowsPath() if like is None else like),
    ),
    "datetime.datetime": _iso(datetime.datetime),
    "datetime.date": _iso(datetime.date),
    "datetime.time": _iso(datetime.time),
    "datetime.timedelta": Atom(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts, _: datetime.timedelta(*parts),
    ),
    "builtins.slice": Atom(
        "slice", lambda part: [part.start, part.stop, part.step], lambda parts, _: slice(*parts)
    ),
    "decimal.Decimal": Atom(
        "Decimal", lambda number: [str(number)], _made_by("decimal", "Decimal", str)
    ),
    "uuid.UUID": Atom("UUID", lambda uuid: [str(uuid)], _made_by("uuid", "UUID", str)),
    "fractions.Fraction": Atom(
        "Fraction",
        lambda number: [number.numerator, number.denominator],
        _made_by("fractions", "Fraction", int, int),
    ),
    "numpy.dtype": Atom("numpy.dtype", dtype_data, lambda data, _: dtype_from(data)),
}


class Record:
    """A kind of object that is nothing but its named fields. This one keeps them as attributes."""

    takes_new_fields = True

    def fields(self, obj: Any) -> dict[Any, Any]:
        return dict(vars(obj))

    def assign(self, obj: Any, fields: Mapping[Any, Any]) -> None:
        vars(obj).update(fields)

    def remove(self, obj: Any, name: Any) -> None:
        del vars(obj)[name]

    def is_frozen(self, obj: Any) -> bool:
        return False

    def with_fields(self, obj: Any, fields: Mapping[Any, Any]) -> Any:
        """Return a copy of `obj` that has these fields."""
        new = copy.copy(obj)
        self.assign(new, fields)
        return new


class DeclaredRecord(Record):
    """Dataclasses and attrs classes."""

    takes_new_fields = False

    def __init__(self, with_attributes: bool) -> None:
        self._with_attributes = with_attributes

    def fields(self, obj: Any) -> dict[Any, Any]:
        declared = (
            dataclasses.fields(obj) if dataclasses.is_dataclass(obj) else attrs.fields(type(obj))
        )
        names = [field.name for field in declared]
        if self._with_attributes:  # Such as the model that `__post_init__` makes.
            names += (
                name
                for name in getattr(obj, "__dict__", ())
                if not name.startswith("__")
                and not isinstance(getattr(type(obj), name, None), functools.cached_property)
            )
        return {name: getattr(obj, name) for name in names if hasattr(obj, name)}

    def assign(self, obj: Any, fields: Mapping[Any, Any]) -> None:
        for name, value in fields.items():
            object.__setattr__(obj, name, value)

    def is_frozen(self, obj: Any) -> bool:
        if dataclasses.is_dataclass(obj):
            return bool(getattr(obj, "__dataclass_params__").frozen)  # noqa: B009
        return type(obj).__setattr__.__name__ == "_frozen_setattrs"


RECORDS = {"argparse.Namespace": Record(), "types.SimpleNamespace": Record()}
_DECLARED = DeclaredRecord(with_attributes=True)


@functools.lru_cache(maxsize=256)
def atom_of_tag(tag: str) -> Atom | None:
    load_builtin()
    return next((atom for atom in ATOMS.values() if atom.tag == tag), None)


def _remembered(find: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(find)


@_remembered
def atom_of(cls: type) -> Atom | None:
    # A subclass of a date, such as pandas' Timestamp, holds more than the text would.
    if issubclass(cls, datetime.date | datetime.timedelta) and cls.__module__ != "datetime":
        return None
    return by_class_name(ATOMS, cls)


@_remembered
def record_of(cls: type) -> Record | None:
    if issubclass(cls, dict | list | tuple):  # It may be a dataclass too, but its items count.
        return None
    is_declared = dataclasses.is_dataclass(cls) or attrs.has(cls)
    return by_class_name(RECORDS, cls) or (_DECLARED if is_declared else None)
