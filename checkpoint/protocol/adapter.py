"""Adapters: what the walk knows about each type of object."""

from __future__ import annotations

import abc
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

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

    #: Rendezvous the object twice means that it is shared. False: it is saved at each place.
    has_identity = True

    # The library's base classes and containers set these two.
    value_kind = Kind.NONE
    warns_of_plain_values = False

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

    value_kind = Kind.TENSOR

    #: What every `type_tag` of this adapter begins with, if it has any. See `rebuild`.
    type_family: str | None = None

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

    def variable_name(self, obj: Any) -> str | None:
        """Return the key that the object has in a name-based checkpoint."""
        return None

    def local_regions(self, obj: Any) -> Sequence[Box] | None:
        """Return the regions of a sharded tensor that this process holds, or None if it is whole.

        A region is a (start, stop) pair for each axis. A restore reads only these.
        """
        return None

    def with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        """Like `with_value`, with one array for each of `local_regions`."""
        return self.with_value(obj, parts[0])

    def is_spread(self, obj: Any) -> bool:
        """Tell whether other processes hold parts of the tensor, so that all must save together."""
        return False

    def local_parts(self, obj: Any) -> Iterable[tuple[Box, Any, int, int]]:
        """Return what this process can save of a spread tensor, in the place of `value`.

        Each part is its region, its value, which copy of that region it is, and how many copies
        all processes hold together. Only one copy is written.
        """
        raise TypeError(f"{type(self).__name__} defines is_spread but not local_parts")

    def type_tag(self, obj: Any) -> str:
        """Return what `rebuild` needs to know: `type_family`, optionally with ":" and more."""
        return self.type_family or "array"

    def rebuild(self, tag: str, value: Array, like: Any) -> Any:
        """Make a new tensor inside plain data. `like` is the live value there, or None.

        `tag` comes from a file, so it must never be used to import or look up anything.
        """
        return value


class StateAdapter(Adapter, abc.ABC):
    """Describes a type whose state is plain data: numbers, strings, containers and tensors."""

    value_kind = Kind.STATE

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
