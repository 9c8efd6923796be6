"""Which adapter serves which type, and what is known of frameworks that are not imported."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from checkpoint.errors import UsageError
from checkpoint.protocol.adapter import Adapter, TensorAdapter
from checkpoint.tensor.tag import Tag

Matches = Callable[[type], bool]
T = TypeVar("T")


class Framework(NamedTuple):
    module: str  # Importing it registers the framework's adapters.
    has_tensors: bool = False  # Whether the package's name is a family of tags too.
    marks_parameters: bool = False  # Whether those tags tell weights from other tensors.


class Unsavable(NamedTuple):
    """A type that has no adapter, and that users may expect to be saved."""

    is_state: bool = True  # Whether a save fails wherever it finds one.
    advice: str = ""


class _Table:
    def __init__(self) -> None:
        self.by_type: dict[type, Adapter] = {}
        self.by_test: list[tuple[Matches, Adapter]] = []
        self.by_family: dict[str, TensorAdapter] = {}

    def add(self, types: type | Matches, adapter: Adapter) -> None:
        if isinstance(types, type):
            self.by_type[types] = adapter
        else:
            self.by_test.append((types, adapter))
        if isinstance(adapter, TensorAdapter) and adapter.type_family:
            self.by_family[adapter.type_family] = adapter

    def passing(self, cls: type) -> Adapter | None:
        return next((adapter for matches, adapter in reversed(self.by_test) if matches(cls)), None)


# The library's adapters are loaded late, when a framework's type is first met. They have a table
# of their own so that they cannot displace what a user registered before then.
_users, _builtin = _Table(), _Table()

# `checkpoint.adapters` fills these three.
FRAMEWORKS: dict[str, Framework] = {}  # By package.
UNSAVABLE: dict[str, Unsavable] = {}  # By "package.Class".
# By name, the recipe steps that depend on live objects. Each takes a `Workbench`, the live objects
# by path, and its own arguments.
RECIPE_STEPS: dict[str, Callable[..., None]] = {}


@functools.cache
def load_builtin() -> None:
    """Have our own adapters fill the tables. Each lookup calls this, so no entry point can forget.

    They build on the layers above this one, which is why they are imported by name.
    """
    importlib.import_module("checkpoint.adapters")


def register_adapter(types: type | Matches, adapter: Adapter) -> None:
    """Use `adapter` for a class and its subclasses, or for each class that passes a test.

    The nearest registered base class wins, then the test registered last, then our own adapters.
    """
    if not isinstance(adapter, Adapter) or not callable(types):
        raise UsageError(
            f"expected a class or a test, and an Adapter instance; found {types!r}, {adapter!r}"
        )
    _users.add(types, adapter)


def register_builtin(types: type | Matches, adapter: Adapter) -> None:
    """Like `register_adapter`, but any adapter that a user registers comes first."""
    _builtin.add(types, adapter)


def frameworks() -> Mapping[str, Framework]:
    load_builtin()
    return FRAMEWORKS


@functools.lru_cache(maxsize=1024)
def _load_package(package: str) -> None:
    if framework := frameworks().get(package):
        importlib.import_module(framework.module)


def by_class_name(table: Mapping[str, T], cls: type) -> T | None:
    """Return the entry of the nearest base class. The keys are like "package.Class"."""
    load_builtin()
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((table[name] for name in names if name in table), None)


def registered_adapter(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        _load_package(str(base.__module__).partition(".")[0])
    for base in cls.__mro__:
        if base in _users.by_type:
            return _users.by_type[base]
        if base in _builtin.by_type:
            return _users.passing(cls) or _builtin.by_type[base]
    return _users.passing(cls) or _builtin.passing(cls)


def adapter_of_tag(tag: Tag) -> TensorAdapter:
    """Return the adapter that rebuilds tensors of a `type_tag`. A file can pick only from these."""
    _load_package(tag.family)
    adapter = _users.by_family.get(tag.family) or _builtin.by_family.get(tag.family)
    if adapter is None:
        raise ValueError(f"no adapter is registered for tensors of the type {str(tag)!r:.60}")
    return adapter
