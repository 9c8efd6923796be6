"""The types that configuration is made of. They are known by name, so none has to be imported.

A file never chooses a class. An atom is rebuilt from the table here, and a record as a copy of a
live one.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import datetime
import functools
import importlib
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import attrs

T = TypeVar("T")


class Atom(NamedTuple):
    """An immutable value that is saved as a little plain data."""

    tag: str
    to_data: Callable[[Any], Any]
    from_data: Callable[[Any, Any], Any]  # Takes the data, and the live value there or None.


def _path(text: str, like: Any) -> Any:
    return type(like)(text) if isinstance(like, pathlib.PurePath) else pathlib.Path(text)


def _iso(kind: Any) -> Atom:
    return Atom(kind.__name__, kind.isoformat, lambda text, _: kind.fromisoformat(text))


def _of_torch(make: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def from_data(data: Any, _: Any) -> Any:
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            return data
        return make(torch, data)

    return from_data


def _torch_dtype(torch: Any, name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"torch has no dtype {name!r}")
    return found


def _list_config(items: Any, like: Any) -> Any:
    return type(like)(items) if type(like).__name__ == "ListConfig" else items


_ATOMS = {
    "pathlib.PurePath": Atom("Path", lambda path: path.as_posix(), _path),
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
    "torch.dtype": Atom(
        "torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _of_torch(_torch_dtype)
    ),
    "torch.device": Atom("torch.device", str, _of_torch(lambda torch, name: torch.device(name))),
    "torch.Size": Atom("torch.Size", tuple, _of_torch(lambda torch, sizes: torch.Size(sizes))),
    "omegaconf.ListConfig": Atom(
        "ListConfig",
        lambda items: sys.modules["omegaconf"].OmegaConf.to_container(items, resolve=False),
        _list_config,
    ),
}
ATOMS_BY_TAG = {atom.tag: atom for atom in _ATOMS.values()}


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


class _Declared(Record):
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


class _TransformersConfig(Record):
    def fields(self, obj: Any) -> dict[Any, Any]:
        # The private attributes say where it was loaded from and which kernels this machine has.
        return {name: value for name, value in vars(obj).items() if not name.startswith("_")}


class _DictConfig(Record):
    def fields(self, obj: Any) -> dict[Any, Any]:
        return dict(obj.items_ex(resolve=False))

    def assign(self, obj: Any, fields: Mapping[Any, Any]) -> None:
        current = self.fields(obj)
        with self._unlocked(obj):
            for name, value in fields.items():
                # Assigning copies the value, which would cut off those who hold the old one.
                if name not in current or current[name] is not value:
                    obj[name] = value

    def remove(self, obj: Any, name: Any) -> None:
        with self._unlocked(obj):
            del obj[name]

    def with_fields(self, obj: Any, fields: Mapping[Any, Any]) -> Any:
        new = copy.deepcopy(obj)
        self.assign(new, fields)
        return new

    def _unlocked(self, obj: Any) -> contextlib.AbstractContextManager[Any]:
        override = sys.modules["omegaconf"].flag_override
        return override(obj, ["readonly", "struct"], [False, False])  # type: ignore[no-any-return]


_RECORDS = {
    "argparse.Namespace": Record(),
    "types.SimpleNamespace": Record(),
    "omegaconf.DictConfig": _DictConfig(),
    "transformers.TrainingArguments": _Declared(with_attributes=False),  # Those are its devices.
    **dict.fromkeys(
        (f"transformers.{n}Config" for n in ("Pretrained", "PreTrained", "Generation")),
        _TransformersConfig(),
    ),
}
_DECLARED = _Declared(with_attributes=True)


def by_class_name(table: Mapping[str, T], cls: type) -> T | None:
    """Return the entry of the nearest base class. The keys are like "package.Class"."""
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((table[name] for name in names if name in table), None)


def _remembered(find: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(find)


@_remembered
def atom_of(cls: type) -> Atom | None:
    # A subclass of a date, such as pandas' Timestamp, holds more than the text would.
    if issubclass(cls, datetime.date | datetime.timedelta) and cls.__module__ != "datetime":
        return None
    return by_class_name(_ATOMS, cls)


@_remembered
def record_of(cls: type) -> Record | None:
    if issubclass(cls, dict | list | tuple):  # Such as transformers' ModelOutput.
        return None
    is_declared = dataclasses.is_dataclass(cls) or attrs.has(cls)
    return by_class_name(_RECORDS, cls) or (_DECLARED if is_declared else None)
