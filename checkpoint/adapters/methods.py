"""State that is reached through a pair of methods or functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from checkpoint.protocol.adapter import StateAdapter
from checkpoint.protocol.registry import register_builtin
from trackable import Trackable


def offering(*methods: str) -> Callable[[type], bool]:
    """Return a test for the classes that have these methods. A `Trackable` has its own hooks."""

    def test(cls: type) -> bool:
        offers = all(callable(getattr(cls, method, None)) for method in methods)
        return offers and not issubclass(cls, Trackable)

    return test


class MethodPair(StateAdapter):
    def __init__(self, get: str, put: str) -> None:
        self._get, self._put = get, put

    def state(self, obj: Any) -> Any:
        return getattr(obj, self._get)()

    def with_state(self, obj: Any, state: Any) -> Any:
        getattr(obj, self._put)(state)
        return obj


class StatePart:
    """A child that an adapter makes up for the part of an object's state that is plain data."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.get, self.put = get, put


class _StatePartAdapter(MethodPair):
    # Each walk makes a new `StatePart`, so one is recognized by its path.
    has_identity = False


register_builtin(StatePart, _StatePartAdapter("get", "put"))
