"""`Module`: a `Trackable` that can list its variables, like `tf.Module`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trackable.base import Trackable, no_constructor
from trackable.variable import Variable
from trackable.watchers import unwrap

_WORD_BOUNDARY = re.compile("(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")


class Module(Trackable):
    """A `Trackable` that lists its variables and submodules.

    The lists are in TensorFlow's order: its own attributes by name, and then each submodule's.
    """

    @no_constructor
    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            self._name = name

    @property
    def name(self) -> str:
        """The name that was given, or else the name of the class in snake case."""
        return vars(self).get("_name") or _WORD_BOUNDARY.sub("_", type(self).__name__).lower()

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables of this module and its submodules, each listed once."""
        return tuple(each for each in _members(self) if isinstance(each, Variable))

    @property
    def trainable_variables(self) -> tuple[Variable, ...]:
        """The `variables` whose `trainable` is true."""
        return tuple(each for each in self.variables if each.trainable)

    @property
    def non_trainable_variables(self) -> tuple[Variable, ...]:
        """The `variables` whose `trainable` is false."""
        return tuple(each for each in self.variables if not each.trainable)

    @property
    def submodules(self) -> tuple[Module, ...]:
        """The modules beneath this one at any depth, each listed once."""
        return tuple(each for each in _members(self) if isinstance(each, Module))


def _members(root: Module) -> Iterator[Variable | Module]:
    seen = {id(root)}
    pending = [root]
    while pending:
        own = list(_nested_members(vars(pending.pop()), seen))
        yield from own
        pending += (each for each in reversed(own) if isinstance(each, Module))


def _nested_members(attributes: dict[str, Any], seen: set[int]) -> Iterator[Variable | Module]:
    pending: list[Any] = [attributes]
    while pending:
        value = unwrap(pending.pop())
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Variable | Module):
            yield value
        elif isinstance(value, Mapping):
            pending += (value[key] for key in sorted(value, key=_in_order, reverse=True))
        elif isinstance(value, list | tuple):
            pending += reversed(value)


def _in_order(key: Any) -> tuple[bool, Any]:
    return (False, key) if isinstance(key, int) else (True, str(key))
