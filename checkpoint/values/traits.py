"""Traits: what a value has besides its items or elements. `save` records them for `load`.

They are its class, its attributes, its place in shared memory, and that it occurs twice. A restore
has no use for them, because the live objects have their own. docs/formats.md lists them.
"""

from __future__ import annotations

import contextvars
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint.errors import Misfit

Traits = dict[str, Any]  # As they are stored, so only JSON.


class Unloadable(Misfit):
    """The file is sound, but a value in it cannot be made here."""

    node: int | None = None  # The innermost that was being built.


class Place(NamedTuple):
    """Where a tensor's elements lie in a block of memory. Offset and strides are in bytes."""

    block: int
    offset: int
    strides: Sequence[int]
    flags: Sequence[str] = ()  # What is done to an element when it is read, such as "conj".


class KeepsTraits:
    """For the adapter of tensors that have attributes, subclasses and views."""

    def block(self, obj: Any) -> object:
        """Return what is equal for tensors in one block of memory, or None if it is in none."""
        return None

    def is_ordinary(self, obj: Any) -> bool:
        """Tell quickly whether `obj` has no traits, unless it shares its block."""
        return False

    def place(self, obj: Any) -> Place:
        """Return where a tensor lies in its block."""
        raise NotImplementedError

    def class_traits(self, obj: Any) -> Traits:
        """Return the traits that concern its class. TypeError refuses the tensor."""
        return {}

    def is_made_of_parts(self, obj: Any) -> bool:
        """Tell whether `obj` can be saved only as plain data, through `parts`."""
        return False

    def attributes(self, obj: Any) -> dict[str, Any]:
        return {}

    def with_class(self, tensor: Any, name: str) -> Any:
        """Return a tensor from `rebuild` as one of the named subclass, or raise `Unloadable`."""
        raise NotImplementedError

    def move(self, tensor: Any, saved_device: str, map_location: Any) -> None:
        """Put a tensor that `load` has made where `map_location` says, or raise `Unloadable`."""

    def share_memory(self, views: Sequence[tuple[Any, Place]], size: int) -> None:
        """Move the tensors into one block of `size` bytes, unless that would change a value."""
        raise NotImplementedError


class Survey(NamedTuple):
    """What is known of the objects of one `save`, by their `id`s."""

    traits: Mapping[int, Traits] = types.MappingProxyType({})
    whole: frozenset[int] = frozenset()  # Those that cannot be nodes, and are saved as plain data.
    packages: frozenset[str] = frozenset()  # Those that define their classes and the bases of them.


_NOTHING = Survey()
# Set for the length of a call of `save`.
SURVEY = contextvars.ContextVar("survey", default=_NOTHING)


def is_in_c_order(tensor: Any, strides: Sequence[int]) -> bool:
    expected = tensor.itemsize
    for size, stride in zip(reversed(tensor.shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def defined_class(name: str, base: type) -> Any:
    """Return the subclass of `base` that this program has defined under a name, or None.

    Nothing is imported. If a class was defined again, as in a notebook, the last one counts.
    """
    classes, seen = [base], {id(base)}
    for cls in classes:  # It grows as we go.
        beneath: list[type] = type.__subclasses__(cls)
        classes += (each for each in beneath if id(each) not in seen)
        seen.update(map(id, beneath))
    found = next((cls for cls in reversed(classes) if class_name(cls) == name), None)
    # A finalizer would run on what the file has put into the object.
    return None if hasattr(found, "__del__") else found


def not_defined(name: str) -> Unloadable:
    return Unloadable(
        f"it is a {name:.100}, which this program has not defined. Import that class first, or "
        "give like=, or framework='numpy' for the bare values"
    )
