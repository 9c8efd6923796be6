"""Keeping a value that an earlier restore left waiting from overwriting a later restore's."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

_numbers = itertools.count()
_waiting: weakref.WeakValueDictionary[int, Precedence] = weakref.WeakValueDictionary()


class Precedence:
    """One restore's place among all those of the process."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self._restored_later: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def begin_waiting(self) -> None:
        _waiting[self.number] = self

    def claim(self, restored: Iterable[Any]) -> None:
        """Tell the earlier restores that still wait to leave these objects alone."""
        alive = (reference() for reference in _waiting.valuerefs())
        earlier = [each for each in alive if each and each.number < self.number]
        for obj in restored if earlier else ():
            # A number or a list cannot be referred to weakly. It is never filled late either.
            with contextlib.suppress(TypeError):
                for each in earlier:
                    each.yield_object(obj)

    def yield_object(self, obj: Any) -> None:
        self._restored_later[id(obj)] = obj

    def has_yielded(self, obj: Any) -> bool:
        return id(obj) in self._restored_later
