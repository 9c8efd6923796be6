"""Moving arrays into one data file of a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from checkpoint.errors import UsageError
from checkpoint.formats.bundle import elements
from checkpoint.formats.bundle.finite_check import FiniteCheck
from checkpoint.formats.bundle.index import Entry, Index
from checkpoint.formats.bundle.shards import Item, Part
from checkpoint.formats.common import checksum
from checkpoint.formats.common.checksum import crc32c, mask
from checkpoint.formats.common.file_writer import SMALL, FileWriter, Span
from checkpoint.storage import Storage, WriteFile
from checkpoint.support.cleanup import guarded
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.tensors import Array, Lazy, stored_bytes

_BATCH = 1 << 18  # The bytes of small tensors that are handled at once, in the processor's cache.


def known_size(items: Sequence[Item]) -> int:
    """Return the bytes that `items` are known to take before any is computed or encoded."""
    return sum(
        (value.dtype.nbytes(value.shape) if value.dtype and value.shape is not None else 0)
        if isinstance(value, Lazy)
        else value.nbytes * (value.dtype.kind not in "OSUT")
        for _, value, _ in items
    )


@guarded
def write_shard(
    storage: Storage,
    path: str,
    shard: int,
    items: Sequence[Item],
    index: Index,
    workers: Workers,
    check: FiniteCheck | None = None,
) -> None:
    """Write `items` back to back, and add their entries to `index`."""
    with storage.create(path) as file:
        if file.in_order:
            file.reserve(0, known_size(items))
        _ShardWriter(file, shard, index, workers, check).write(items)


class _ShardWriter:
    def __init__(
        self, file: WriteFile, shard: int, index: Index, workers: Workers, check: FiniteCheck | None
    ) -> None:
        self._check = check
        self._writer = FileWriter(file, workers, checksum.MASKED)
        self._shard = shard
        self._index = index
        self._large: list[tuple[str, Part | None, Entry, list[Span]]] = []

    def write(self, items: Sequence[Item]) -> None:
        writer, start, held = self._writer, 0, 0
        plain, as_is = np.ndarray, dtypes.stored_as_is
        for place, (name, value, part) in enumerate(items):
            is_plain = type(value) is plain and part is None and (size := value.nbytes) <= SMALL
            if not (is_plain and as_is(value.dtype)):
                self._add_small(items[start:place])
                self._add(name, value, part)
                start, held = place + 1, 0
            elif (held := held + size) > _BATCH:
                self._add_small(items[start : place + 1])
                start, held = place + 1, 0
        self._add_small(items[start:])
        writer.flush()
        for name, part, entry, spans in self._large:
            record_entry(self._index, name, part, entry._replace(crc=mask(writer.checksum(spans))))

    def _add_small(self, items: Sequence[Any]) -> None:
        """Add plain arrays that are stored as they are, as most tensors of a large graph are."""
        if not items:
            return
        names, arrays, _ = zip(*items, strict=True)
        types = list(map(dtypes.stored_as_is, map(attrgetter("dtype"), arrays)))
        data = list(map(np.ndarray.tobytes, arrays))
        sizes, shapes = list(map(len, data)), map(attrgetter("shape"), arrays)
        offsets = accumulate(sizes, initial=self._writer.offset)
        crcs = checksum.masked(list(map(crc32c, data)))
        rows = zip(types, shapes, repeat(self._shard), offsets, sizes, crcs, repeat(()))
        self._index.tensors.update(zip(names, map(tuple.__new__, repeat(Entry), rows), strict=True))
        self._writer.add_bytes(b"".join(data))
        if self._check:
            self._check.add_small(names, types, data)

    def _add(self, name: str, value: Array | Lazy, part: Part | None) -> None:
        array = tensors.load(value, name)
        if array is None:
            return
        dtype, offset = tensors.dtype_of(value) or tensors.dtype_of(array), self._writer.offset
        assert dtype is not None
        if dtype.size and array.nbytes > SMALL:
            entry = Entry(dtype, array.shape, self._shard, offset, array.nbytes)
            list_slice(self._index, name, part, entry)
            inspect = self._check.for_pieces(name, dtype) if self._check else None
            spans = self._writer.add_large(array, isinstance(value, Lazy), inspect)
            self._large.append((name, part, entry, spans))
            return
        if dtype.size:
            data = stored_bytes(array).tobytes()
            crc = mask(crc32c(data))
            if self._check:
                self._check.add_small([name], [dtype], [data])
        else:
            data, crc = elements.encode(dtype, array)
        entry = Entry(dtype, array.shape, self._shard, offset, len(data), crc)
        list_slice(self._index, name, part, entry)
        record_entry(self._index, name, part, entry)
        self._writer.add_bytes(data)


def list_slice(index: Index, name: str, part: Part | None, entry: Entry) -> None:
    """Add a slice to its tensor's entry, which lists them in the order they were given."""
    if part is not None:
        full = index.tensors.get(name) or Entry(entry.dtype, part.shape)
        if full.dtype is not entry.dtype:
            raise UsageError(f"{name}: its slices are both {full.dtype} and {entry.dtype}")
        index.tensors[name] = full._replace(slices=(*full.slices, part.extents))


def record_entry(index: Index, name: str, part: Part | None, entry: Entry) -> None:
    if part is None:
        index.tensors[name] = entry
    else:
        index.pieces[name, part.extents] = entry
