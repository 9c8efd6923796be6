"""Ways for an object to save state that is not held in variables."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from trackable.base import Trackable

C = TypeVar("C", bound=type)

LEGACY_NAME = "_legacy_saveable_name"


class PythonState(Trackable, abc.ABC):
    """An object that is saved as one string."""

    @abc.abstractmethod
    def serialize(self) -> str | bytes:
        """Return the state."""

    @abc.abstractmethod
    def deserialize(self, string_value: bytes) -> None:
        """Restore the state from what `serialize` returned, which always arrives as bytes."""


class SaveSpec:
    """One tensor to save under `name`.

    `tensor` is an array, or a function that returns one when the save needs it (or None, to save
    nothing). `slice_spec` is "" or TensorFlow's shape_and_slice string, such as "4 6 0,2:-".
    `device` is accepted for code written against TensorFlow, and has no effect.
    """

    def __init__(
        self,
        tensor: Any,
        slice_spec: str = "",
        name: str = "",
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        self._tensor = tensor
        self.slice_spec = slice_spec
        self.name = name
        self.dtype = getattr(tensor, "dtype", None) if dtype is None else dtype
        self.device = device

    @property
    def tensor(self) -> Any:
        """The value to save. If a function was given, each access calls it."""
        return self._tensor() if callable(self._tensor) else self._tensor


# Returns a spec's tensor as it was given, so a function is not called.
given_tensor: Callable[[SaveSpec], Any] = operator.attrgetter("_tensor")


class SaveableObject:
    """The legacy way to save custom state: some `SaveSpec`s and a method that restores them."""

    def __init__(self, op: Any, specs: Sequence[SaveSpec], name: str) -> None:
        self.op = op
        self.specs = specs
        self.name = name

    def restore(self, restored_tensors: Sequence[Any], restored_shapes: Any) -> object:
        """Override to restore from one array for each of `specs`. `restored_shapes` is None."""
        raise TypeError(f"{type(self).__name__} does not define restore")


def legacy_saveable_name(name: str) -> Callable[[C], C]:
    """Keep a class's old keys after it moves from a saveable `name` to `_serialize_to_tensors`."""

    def decorate(cls: C) -> C:
        setattr(cls, LEGACY_NAME, name)
        return cls

    return decorate
