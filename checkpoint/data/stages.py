"""The parts of a `Dataset` that its iterator needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Visit(NamedTuple):
    """The seeds and epochs that a stage needs, besides a position, to compute an element."""

    seeds: Sequence[int]  # One for each shuffle, in order.
    epochs: tuple[int, ...]  # The iterator's own, then one for each repeat downstream.


Getter = Callable[[int, Visit], Any]


class Stage(NamedTuple):
    definition: dict[str, Any]  # "stage", and the arguments of the method of that name.
    payload: Any = None  # The arrays or the function, which are not part of the definition.


class Pipeline(Protocol):
    stages: tuple[Stage, ...]
    length: int | None  # None if it never ends.

    def element(self, position: int, seeds: Sequence[int], epoch: int) -> Any: ...

    def definition(self) -> list[dict[str, Any]]: ...
