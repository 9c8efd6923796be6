"""Lightning's hyperparameters, which it pickles and so lets be any object."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import importlib
import typing
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from checkpoint.catalog.lookup import items_of
from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.view import LiveGraph, ObjectGraphView
from checkpoint.values.loaded_types import SavedRecord, saved_record


def as_config(fields: Any) -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module("omegaconf").OmegaConf.create(fields)
    return saved_record("DictConfig", fields)


def _is_data(value: Any) -> bool:
    if Lister().is_plain((value,)):
        return True
    with contextlib.suppress(UnsavableError):
        objects = LiveGraph(ObjectGraphView([value])).walk().objects
        return Lister().has_only_data(value) and all(map(_has_elements, objects))
    return False


def _has_elements(value: Any) -> bool:
    """Tell whether it is no tensor, or one whose elements a folder can hold."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return all(isinstance(item, str | bytes) for item in value.flat)
    return getattr(value, "is_meta", None) is not True


def without_objects(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the values with a note in the place of each that is no data, and those names."""
    names = [name for name, value in values.items() if not _is_data(value)]
    notes = {name: saved_record("NotSaved", {"was": f"{values[name]!r:.200}"}) for name in names}
    return {**values, **notes}, names


def records_in(value: Any, path: str = "", names: Container[str] = ()) -> Iterator[str]:
    """Yield the paths of what has lost its class. `names` stand for classes and functions."""
    if isinstance(value, SavedRecord) or (type(value) is str and value in names):
        yield path
    else:
        for name, item in items_of(value) or ():
            yield from records_in(item, keys.join_path(path, str(name)), names)


def annotations_of(function: Any) -> dict[str, Any]:
    with contextlib.suppress(NameError, TypeError):  # One names a class that is not imported.
        return typing.get_type_hints(function)
    return {}


def as_declared(value: Any, annotation: Any) -> Any:
    """Give a record its class back if the annotation names it. A file never chooses a class."""
    inner = typing.get_args(annotation)
    if type(value) in (list, tuple):
        return type(value)(as_declared(item, annotation) for item in value)
    if type(value) is dict:
        return {name: as_declared(item, annotation) for name, item in value.items()}
    if not isinstance(value, SavedRecord):
        return value
    if inner:
        built = (as_declared(value, each) for each in inner)
        return next((each for each in built if each is not value), value)
    if type(value).__name__.rpartition(".")[2] != getattr(annotation, "__name__", None):
        return value
    if isinstance(annotation, enum.EnumType):
        return annotation(*value.args)
    if not (isinstance(annotation, type) and dataclasses.is_dataclass(annotation)):
        return value
    hints, built_one = annotations_of(annotation), object.__new__(annotation)
    fields = {name: as_declared(item, hints.get(name)) for name, item in vars(value).items()}
    if any(records_in(fields)):
        return value
    for name, item in fields.items():  # As unpickling would, without running `__post_init__`.
        object.__setattr__(built_one, name, item)
    return built_one
