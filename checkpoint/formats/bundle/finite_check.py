"""`FiniteCheck`: which tensors of a save hold NaN or infinity, found while they are written."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

from checkpoint.formats.bundle.shards import Item
from checkpoint.support.workers import Workers
from checkpoint.tensor import digests, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.finite import finite_test

# Hears the keys that are not finite, before the commit, which it can stop by raising.
Review = Callable[[set[str]], None]


class FiniteCheck:
    def __init__(self) -> None:
        self.nonfinite: set[str] = set()

    def add_small(self, names: Sequence[str], types: Sequence[Any], data: Sequence[bytes]) -> None:
        """Test tensors a type at a time, and singly only if that finds something."""
        for dtype in dict(zip(map(id, types), types, strict=True)).values():
            if test := finite_test(dtype):
                places = [place for place, each in enumerate(types) if each is dtype]
                if not test(b"".join(map(data.__getitem__, places))):
                    self.nonfinite.update(names[place] for place in places if not test(data[place]))

    def for_pieces(self, name: str, dtype: DType) -> Callable[[memoryview], None] | None:
        """Return what tests a piece of a large tensor, on any thread."""
        if (test := finite_test(dtype)) is None:
            return None

        def check(piece: memoryview) -> None:
            if name not in self.nonfinite and not test(piece):
                self.nonfinite.add(name)

        return check

    def add_unwritten(self, items: Sequence[Item], workers: Workers) -> None:
        """Test tensors that take no other pass, because the save shares their file."""
        named = collections.defaultdict(list)
        for name, value, _ in items:
            named[tensors.dtype_of(value)].append((name, value))
        for dtype, values in named.items():
            if dtype and (test := finite_test(dtype)):
                results = map(all, digests.over_slabs(values, test, workers))
                self.nonfinite |= {n for (n, _), ok in zip(values, results, strict=True) if not ok}
