"""`LastSave`: what one save worked out, for the next to use if the graph is the same.

Every save walks the live objects anew, and each part here is used again only if all that it was
made from is equal to what that walk found. So no change can go unnoticed, however it was made. It
holds only names, numbers and bytes, so it keeps no object alive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class LastSave:
    def __init__(self) -> None:
        self._parts: dict[str, tuple[Any, Any]] = {}

    def part(self, name: str, made_from: object, make: Callable[[], T]) -> T:
        """Return what `make` gives. Neither that nor `made_from` may be changed afterwards."""
        last = self._parts.get(name)
        if last is None or last[0] != made_from:
            last = self._parts[name] = made_from, make()
        made: T = last[1]
        return made
