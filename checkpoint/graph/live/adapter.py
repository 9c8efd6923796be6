"""Adapters: what the walk knows about each type of object, and the registry of them."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from checkpoint.errors import UsageError
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array


class Kind(enum.Enum):
    """How an object's own value, if it has one, is saved."""

    NONE = enum.auto()
    TENSOR = enum.auto()
    STATE = enum.auto()
    HOOKS = enum.auto()  # Through `_serialize_to_tensors` or legacy saveables.
    PYTHON_STATE = enum.auto()
    REFUSED = enum.auto()


class Adapter:
    """Describes a type that holds other objects. docs/extending.md has examples."""

    #: A restore replaces the object in its parent with what the `with_*` methods return.
    immutable = False
    #: Numbers, strings and the like among the children are state, not configuration.
    keeps_plain_values = False

    _kind = Kind.NONE
    _has_identity = True  # Whether meeting the object twice means that it is shared.
    _warns_of_plain_values = False

    def children(self, obj: Any) -> Mapping[Any, Any]:
        """Return the objects that `obj` holds, by name and in a stable order."""
        return {}

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        """Put new children in the place of immutable ones, and return the object."""
        for name, child in replacements.items():
            setattr(obj, name, child)
        return obj


class TensorAdapter(Adapter, abc.ABC):
    """Describes a type that is saved like a variable."""

    _kind = Kind.TENSOR

    @abc.abstractmethod
    def value(self, obj: Any) -> Any:
        """Return a numpy array, or a lazy `SaveSpec` if making one takes a copy."""

    @abc.abstractmethod
    def with_value(self, obj: Any, value: Array) -> Any:
        """Give the object a value that has passed every check, and return the object."""

    def layout(self, obj: Any) -> tuple[Any, Shape | None]:
        """Return the dtype and shape that a saved value must have. None accepts any."""
        return obj.dtype, tuple(obj.shape)

    def memory(self, obj: Any) -> Array | None:
        """Return a writable view of the object's memory, to read into without `with_value`."""
        return None

    def after_fill(self, obj: Any) -> None:
        """Hear that `memory` was written."""

    def _name(self, obj: Any) -> str | None:
        """Return the key that the object has in a name-based checkpoint."""
        return None

    def _boxes(self, obj: Any) -> Sequence[Box] | None:
        """Return the parts that this process holds of a sharded tensor, for `_with_parts`."""
        return None

    def _is_spread(self, obj: Any) -> bool:
        """Tell whether other processes hold parts of the tensor, and must be met to save it."""
        return False

    def _with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        return self.with_value(obj, parts[0])

    def _tag(self, obj: Any) -> str:
        """Return the name of the maker that rebuilds the object inside plain state."""
        return "array"


class StateAdapter(Adapter, abc.ABC):
    """Describes a type whose state is plain data: numbers, strings, containers and tensors."""

    _kind = Kind.STATE

    @abc.abstractmethod
    def state(self, obj: Any) -> Any: ...

    @abc.abstractmethod
    def with_state(self, obj: Any, state: Any) -> Any:
        """Take back what `state` gave, and return the object. Raising undoes the whole restore."""


class OptimizerAdapter(Adapter, abc.ABC):
    """Describes a type that keeps named state for each variable it trains."""

    @abc.abstractmethod
    def slots(self, obj: Any) -> Iterable[tuple[Any, str, Any]]:
        """Return (variable, slot name, slot) for each slot. A slot is a tensor or plain data."""

    @abc.abstractmethod
    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        """Return a slot, or None."""

    @abc.abstractmethod
    def new_slot(
        self, obj: Any, variable: Any, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> Any:
        """Return a tensor to restore into, without attaching it."""

    @abc.abstractmethod
    def set_slot(self, obj: Any, variable: Any, name: str, slot: Any) -> None: ...

    def variables(self, obj: Any) -> Iterable[Any] | None:
        """Return the only variables that may have slots. None: any may."""
        return None


Matches = Callable[[type], bool]

_by_type: dict[type, Adapter] = {}
_by_test: list[tuple[Matches, Adapter]] = []
_our_tests: list[tuple[Matches, Adapter]] = []
_loaders: dict[str, Callable[[], object]] = {}


def register_adapter(types: type | Matches, adapter: Adapter) -> None:
    """Use `adapter` for a class and its subclasses, or for each class that passes a test.

    The nearest registered base class wins, then the test registered last, then our own adapters.
    """
    if not isinstance(adapter, Adapter) or not callable(types):
        raise UsageError(
            f"expected a class or a test, and an Adapter instance; found {types!r}, {adapter!r}"
        )
    # Ours may be loaded late, and must not displace what a user registered before that.
    ours = type(adapter).__module__.startswith("checkpoint.")
    if not isinstance(types, type):
        (_our_tests if ours else _by_test).append((types, adapter))
    elif not (ours and types in _by_type):
        _by_type[types] = adapter


def register_loader(package: str, load: Callable[[], object]) -> None:
    """Call `load`, which registers adapters, once a class from `package` is met."""
    _loaders[package] = load


def load_package(package: str) -> None:
    if package in _loaders:
        _loaders[package]()
        _loaders.pop(package, None)


def registered_adapter(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        load_package(str(base.__module__).partition(".")[0])
    by_type = next((_by_type[base] for base in cls.__mro__ if base in _by_type), None)
    if by_type is not None and not type(by_type).__module__.startswith("checkpoint."):
        return by_type
    return _passing(_by_test, cls) or by_type or _passing(_our_tests, cls)


def _passing(tests: list[tuple[Matches, Adapter]], cls: type) -> Adapter | None:
    return next((adapter for matches, adapter in reversed(tests) if matches(cls)), None)
