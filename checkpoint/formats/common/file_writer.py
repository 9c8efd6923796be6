"""`FileWriter`: moving arrays into one file on several threads, with their checksums.

Every container writes through this. It only says which bytes come next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from checkpoint.formats.common.checksum import Scheme
from checkpoint.storage import WriteFile
from checkpoint.support.workers import Job, Workers
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.tensors import Array, Lazy, stored_bytes

SMALL = 1 << 16  # Tensors of up to this many bytes are gathered and written together.
# A thread writes and checksums one window of the file at a time. Aligned windows let the kernel
# use huge pages, which are also much faster to read back.
_WINDOW = 1 << 22
_SLAB = 1 << 21  # The most bytes copied at once from an array that is not in the stored order.
# Flush once this many bytes are held only for this save: gathered, encoded or lazily computed.
_MAX_HELD = 1 << 24

Span = list[int]  # The size of a piece of a tensor, and its checksum once it is written.
# Looks at whole elements of a tensor, on the thread that has just written them.
Inspect = Callable[[memoryview], None]


class _Piece(NamedTuple):
    content: memoryview | Array
    span: Span | None
    inspect: Inspect | None = None
    # A window may cut an element. These are the whole ones in the piece, and the one at its end.
    whole: slice = slice(None)
    cut: memoryview | None = None


Window = list[_Piece]


class FileWriter:
    """Assigns offsets first, so that threads can then write the pieces in any order."""

    def __init__(self, file: WriteFile, workers: Workers, scheme: Scheme) -> None:
        self._file, self._workers, self._scheme = file, workers, scheme
        self.offset = 0  # Where the next bytes go.
        self._queued = self._flushed = self._held = 0
        self._gathered: list[bytes] = []
        self._jobs: list[Job] = []
        self._window: Window = []
        self._blanks: list[tuple[int, Callable[[], bytes]]] = []

    def add_bytes(self, data: bytes) -> None:
        if len(data) > SMALL:  # Gathering would only copy it again.
            self._close_gathered()
            self._queue(memoryview(data), None)
        else:
            self._gathered.append(data)
        self.offset += len(data)
        self._held += len(data)
        if self._held > _MAX_HELD:
            self.flush()

    def add_tensor(self, tensor: Array | Lazy, label: str) -> list[Span]:
        """Add a tensor of numbers. After a flush, `checksum` takes what this returns."""
        array = tensors.load(tensor, label)
        assert array is not None
        if array.nbytes > SMALL:
            return self.add_large(array, is_held=array is not tensor)
        data = stored_bytes(array).tobytes()
        self.add_bytes(data)
        return [[len(data), self._scheme.update(data, 0)]]

    def add_large(self, array: Array, is_held: bool, inspect: Inspect | None = None) -> list[Span]:
        """`is_held` says that the array exists only for this save, and should be freed soon."""
        self._close_gathered()
        spans: list[Span] = []
        if array.flags.c_contiguous and dtypes.stored_as_is(array.dtype):
            self._queue(stored_bytes(array).data, spans, inspect, array.itemsize)
        else:  # Each slab is put in order by the thread that writes it.
            for box in regions.slabs(array.shape, _SLAB // array.itemsize):
                view = array[regions.index_of(box)]
                spans.append([view.nbytes, 0])
                self._close_window()
                self._window.append(_Piece(view, spans[-1], inspect))
                self._queued += view.nbytes
            self._close_window()
        self.offset += array.nbytes
        self._held += array.nbytes if is_held else 0
        if self._held > _MAX_HELD:
            self.flush()
        return spans

    def add_later(self, size: int, make: Callable[[], bytes]) -> None:
        """Add bytes that depend on the checksums of what was added before them."""
        if self._file.in_order:
            self.flush()
            self.add_bytes(make())
        else:
            self._blanks.append((self.offset, make))
            self.add_bytes(bytes(size))

    def checksum(self, spans: list[Span]) -> int:
        crc = 0
        for size, span_crc in spans:
            crc = self._scheme.join(crc, span_crc, size)
        return crc

    def flush(self) -> None:
        self._close_gathered()
        self._close_window()
        self._file.reserve(self._flushed, self.offset - self._flushed)
        self._workers.run(self._jobs, self._file.in_order)
        for offset, make in self._blanks:
            self._file.write(offset, make())
        self._jobs, self._blanks = [], []
        self._flushed, self._held = self.offset, 0

    def _queue(
        self,
        data: memoryview,
        spans: list[Span] | None,
        inspect: Inspect | None = None,
        itemsize: int = 1,
    ) -> None:
        stop = 0
        while stop < len(data):
            start, stop = stop, min(stop + _WINDOW - self._queued % _WINDOW, len(data))
            piece, last = data[start:stop], stop - stop % itemsize
            whole = slice(-start % itemsize, max(last - start, 0))
            cut = data[last : last + itemsize] if last < stop else None
            if spans is not None:
                spans.append([len(piece), 0])
            self._window.append(_Piece(piece, spans[-1] if spans else None, inspect, whole, cut))
            self._queued += len(piece)
            if self._queued % _WINDOW == 0:
                self._close_window()

    def _close_gathered(self) -> None:
        self._queue(memoryview(b"".join(self._gathered)), None)
        self._gathered.clear()

    def _close_window(self) -> None:
        if self._window:
            size = sum(piece.content.nbytes for piece in self._window)
            job = functools.partial(self._write_window, self._queued - size, size, self._window)
            self._jobs.append((size, job))
            self._window = []

    def _write_window(self, offset: int, size: int, window: Window) -> None:
        pieces = [p if isinstance(p, memoryview) else stored_bytes(p).data for p, *_ in window]
        # Another thread may be changing the arrays, so the checksum is taken of what was stored.
        stored = self._file.store(offset, pieces)
        for piece, (_, span, inspect, whole, cut) in zip(pieces, window, strict=True):
            if span:  # The write has just brought the bytes into the processor's cache.
                span[1] = self._scheme.update(stored[: len(piece)], 0)
            if inspect:
                inspect(stored[: len(piece)][whole])
            if inspect and cut:
                inspect(cut)
            stored = stored[len(piece) :]
        self._file.written(offset, size)
