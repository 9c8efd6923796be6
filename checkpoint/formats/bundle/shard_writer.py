"""Moving arrays into one data file of a bundle."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from checkpoint.errors import UsageError
from checkpoint.formats.bundle import elements
from checkpoint.formats.bundle.index import Entry, Index
from checkpoint.formats.bundle.shards import Item, Part
from checkpoint.formats.common import checksum
from checkpoint.formats.common.checksum import crc32c, mask
from checkpoint.storage import Storage, WriteFile
from checkpoint.support.cleanup import guarded
from checkpoint.support.workers import Job, Workers
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.tensors import Array, Lazy, stored_bytes

_SMALL = 1 << 16  # Tensors of up to this many bytes are gathered and written together.
# A thread writes and checksums one window of the file at a time. Aligned windows let the kernel
# use huge pages, which are also much faster to read back.
_WINDOW = 1 << 22
_SLAB = 1 << 21  # The most bytes copied at once from an array that is not in the stored order.
# Flush once this many bytes are held only for this save: gathered, encoded or lazily computed.
_MAX_HELD = 1 << 24

Span = list[int]  # The size of a piece of a tensor, and its checksum once it is written.
Window = list[tuple[memoryview | Array, Span | None]]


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
    storage: Storage, path: str, shard: int, items: Sequence[Item], index: Index, workers: Workers
) -> None:
    """Write `items` back to back, and add their entries to `index`."""
    with storage.create(path) as file:
        if file.in_order:
            file.reserve(0, known_size(items))
        _ShardWriter(file, shard, index, workers).write(items)


class _ShardWriter:
    """Assigns offsets first, so that threads can then write the pieces in any order."""

    def __init__(self, file: WriteFile, shard: int, index: Index, workers: Workers) -> None:
        self._file = file
        self._shard = shard
        self._index = index
        self._workers = workers
        self._offset = self._queued = self._flushed = self._held = 0
        self._gathered: list[bytes] = []
        self._jobs: list[Job] = []
        self._unfinished: list[tuple[str, Part | None, Entry, list[Span]]] = []
        self._window: Window = []

    def write(self, items: Sequence[Item]) -> None:
        entries, as_is, shard = self._index.tensors, dtypes.stored_as_is, self._shard
        new = tuple.__new__
        for name, value, part in items:
            if part is None and type(value) is np.ndarray and value.nbytes <= _SMALL:
                dtype = as_is(value.dtype)
            else:
                dtype = None
            if dtype and type(value) is np.ndarray:  # Most tensors of a large graph.
                data = value.tobytes()
                size = len(data)
                fields = dtype, value.shape, shard, self._offset, size, mask(crc32c(data)), ()
                entries[name] = new(Entry, fields)
                self._gathered.append(data)
                self._offset += size
                self._held += size
            else:
                self._add(name, value, part)
            if self._held > _MAX_HELD:
                self._flush()
        self._flush()

    def _add(self, name: str, value: Array | Lazy, part: Part | None) -> None:
        array = tensors.load(value, name)
        if array is None:
            return
        dtype = tensors.dtype_of(value) or tensors.dtype_of(array)
        assert dtype is not None
        if dtype.size and array.nbytes > _SMALL:
            self._add_large(name, array, dtype, part)
            self._held += array.nbytes if isinstance(value, Lazy) else 0
            return
        if dtype is dtypes.STRING:
            data, crc = elements.encode_strings(array)
        elif dtype is dtypes.VARIANT:
            data, crc = elements.encode_variants(array)
        else:
            data = stored_bytes(array).tobytes()
            crc = mask(crc32c(data))
        entry = Entry(dtype, array.shape, self._shard, self._offset, len(data), crc)
        list_slice(self._index, name, part, entry)
        record_entry(self._index, name, part, entry)
        self._gathered.append(data)
        self._offset += len(data)
        self._held += len(data)

    def _add_large(self, name: str, array: Array, dtype: DType, part: Part | None) -> None:
        self._close_gathered()
        entry = Entry(dtype, array.shape, self._shard, self._offset, array.nbytes)
        spans: list[Span] = []
        if array.flags.c_contiguous and dtypes.stored_as_is(array.dtype):
            self._queue(stored_bytes(array).data, spans)
        else:  # Each slab is put in order by the thread that writes it.
            for box in regions.slabs(array.shape, _SLAB // dtype.size):
                view = array[regions.index_of(box)]
                spans.append([view.nbytes, 0])
                self._close_window()
                self._window.append((view, spans[-1]))
                self._queued += view.nbytes
            self._close_window()
        self._offset += array.nbytes
        list_slice(self._index, name, part, entry)
        self._unfinished.append((name, part, entry, spans))

    def _queue(self, data: memoryview, spans: list[Span] | None) -> None:
        while data:
            piece = data[: _WINDOW - self._queued % _WINDOW]
            data = data[len(piece) :]
            if spans is not None:
                spans.append([len(piece), 0])
            self._window.append((piece, spans[-1] if spans else None))
            self._queued += len(piece)
            if self._queued % _WINDOW == 0:
                self._close_window()

    def _close_window(self) -> None:
        if self._window:
            size = sum(piece.nbytes for piece, _ in self._window)
            job = functools.partial(self._write_window, self._queued - size, size, self._window)
            self._jobs.append((size, job))
            self._window = []

    def _write_window(self, offset: int, size: int, window: Window) -> None:
        pieces = [p if isinstance(p, memoryview) else stored_bytes(p).data for p, _ in window]
        # Another thread may be changing the arrays, so the checksum is taken of what was stored.
        stored = self._file.store(offset, pieces)
        for piece, (_, span) in zip(pieces, window, strict=True):
            if span:  # The write has just brought the bytes into the processor's cache.
                span[1] = crc32c(stored[: len(piece)])
            stored = stored[len(piece) :]
        self._file.written(offset, size)

    def _close_gathered(self) -> None:
        self._queue(memoryview(b"".join(self._gathered)), None)
        self._gathered.clear()

    def _flush(self) -> None:
        self._close_gathered()
        self._close_window()
        self._file.reserve(self._flushed, self._offset - self._flushed)
        self._workers.run(self._jobs, self._file.in_order)
        for name, part, entry, spans in self._unfinished:
            crc = 0
            for size, span_crc in spans:
                crc = checksum.join(crc, span_crc, size)
            record_entry(self._index, name, part, entry._replace(crc=mask(crc)))
        self._jobs, self._unfinished = [], []
        self._flushed, self._held = self._offset, 0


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
