"""The way back from a change to a container."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

Undo = Callable[[], object]


def noting_items(container: Any) -> Undo:
    """Return the function that gives a dict, list, set or deque its present items again."""
    return functools.partial(_put_items_back, container, _contents(container))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _put_items_back(container: Any, old: list[Any]) -> None:
    """A framework may watch its containers, so one that has not changed is not touched."""
    new = _contents(container)
    if len(new) == len(old) and all(map(operator.is_, new, old)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(old, old[len(old) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)
