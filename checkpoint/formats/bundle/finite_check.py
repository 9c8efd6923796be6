"""`FiniteCheck`: which tensors of a save hold NaN or infinity, found while they are written."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from checkpoint.formats.bundle.shards import Item
from checkpoint.support.workers import Workers
from checkpoint.tensor import digests, dtypes, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.finite import finite_test

_BATCH = 1 << 18  # Small tensors are tested together, in batches that fit the processor's cache.

# Hears the keys that are not finite, before the commit, which it can stop by raising.
Review = Callable[[set[str]], None]


class FiniteCheck:
    def __init__(self) -> None:
        self._found: set[str] = set()
        self._small: dict[int, list[tuple[str, bytes]]] = collections.defaultdict(list)
        self._held = 0

    def add_small(self, name: str, dtype: DType, data: bytes) -> None:
        self._small[dtype.as_datatype_enum].append((name, data))
        self._held += len(data)
        if self._held > _BATCH:
            self._test_small()

    def for_pieces(self, name: str, dtype: DType) -> Callable[[memoryview], None] | None:
        """Return what tests a piece of a large tensor, on any thread."""
        if (test := finite_test(dtype)) is None:
            return None

        def check(piece: memoryview) -> None:
            if name not in self._found and not test(piece):
                self._found.add(name)

        return check

    def add_unwritten(self, items: Sequence[Item], workers: Workers) -> None:
        """Test tensors that take no other pass, because the save shares their file."""
        named = collections.defaultdict(list)
        for name, value, _ in items:
            named[tensors.dtype_of(value)].append((name, value))
        for dtype, values in named.items():
            if dtype and (test := finite_test(dtype)):
                results = map(all, digests.over_slabs(values, test, workers))
                self._found |= {n for (n, _), ok in zip(values, results, strict=True) if not ok}

    def nonfinite(self) -> set[str]:
        self._test_small()
        return self._found

    def _test_small(self) -> None:
        for number, batch in self._small.items():
            test = finite_test(dtypes.by_number(number))
            if test and not test(b"".join([data for _, data in batch])):
                self._found.update(name for name, data in batch if not test(data))
        self._small.clear()
        self._held = 0
