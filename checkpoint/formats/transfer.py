"""Moving the bytes of a bundle's data files into arrays, with every checksum checked."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from operator import itemgetter

import numpy as np
from google.protobuf.message import DecodeError

from checkpoint import dtypes, regions
from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats import checksum, elements
from checkpoint.formats.checksum import crc32c, mask
from checkpoint.formats.index import Entry
from checkpoint.formats.source import KEEP_BUDGET, place
from checkpoint.formats.wire import Malformed
from checkpoint.regions import Box
from checkpoint.storage import ReadFile, Storage
from checkpoint.tensors import Array
from checkpoint.workers import Job, Workers

_SMALL = 1 << 16  # Up to here, neighbours are fetched together.
_SPAN = 1 << 23  # What a thread takes at a time.
_STEP = 1 << 19  # Checksummed while it is still in the processor's cache.
_SLAB = 1 << 21  # Scratch for targets that cannot be read into directly.

# Offset, entry, key, the target, and the part of the stored piece that the target stands for.
# That part may reach beyond the piece. None means exactly the piece.
Piece = tuple[int, Entry, str, Array | None, Box | None]


class Transfer:
    """The reads of one request, in file order: small tensors in batches, large ones in spans."""

    def __init__(
        self, storage: Storage, pieces: dict[ReadFile, list[Piece]], big_endian: bool
    ) -> None:
        self._order = ">" if big_endian else "<"
        self._step = _STEP if storage.is_local else _SPAN
        self._slab = _SLAB if storage.is_local else _SPAN
        self._batches: list[tuple[ReadFile, int, int, list[Piece]]] = []
        self._large: list[tuple[ReadFile, Piece]] = []
        self._kept: dict[int, bytes] = {}
        self._scratch = threading.local()
        self.size = 0
        for file, in_file in pieces.items():
            in_file.sort(key=itemgetter(0))
            self._arrange(file, in_file, storage)

    def _arrange(self, file: ReadFile, pieces: list[Piece], storage: Storage) -> None:
        gap, limit = storage.read_gap, storage.batch_size
        small = _SMALL if storage.is_local else limit // 4
        batch: list[Piece] = []
        start = end = 0
        for piece in pieces:
            offset, size = piece[0], piece[1].size
            if size > small:
                self._large.append((file, piece))
                self.size += size
                continue
            if batch and (offset - end > gap or offset + size - start > limit):
                self._add_batch(file, start, end, batch)
                batch = []
            if not batch:
                start = end = offset
            batch.append(piece)
            if offset + size > end:
                end = offset + size
        if batch:
            self._add_batch(file, start, end, batch)

    def _add_batch(self, file: ReadFile, start: int, end: int, batch: list[Piece]) -> None:
        self._batches.append((file, start, end - start, batch))
        self.size += end - start

    def run(self, workers: Workers, fill: bool) -> None:
        """Check everything, and with `fill` copy it too."""
        jobs: list[Job] = []
        checks: list[Callable[[], None]] = []
        for file, piece in self._large:
            spans = self._spans(file, piece, piece[3] if fill else None)
            if piece[1].dtype.size:
                crcs = [0] * len(spans)
                checks.append(functools.partial(_check_spans, file, piece, spans, crcs))
                spans = [
                    (size, functools.partial(_store, crcs, i, read))
                    for i, (size, read) in enumerate(spans)
                ]
            jobs += spans
        budget = 0 if fill else KEEP_BUDGET
        for number, (_, _, size, _) in enumerate(self._batches):
            budget -= size
            jobs.append((size, functools.partial(self._read_batch, number, fill, budget >= 0)))
        workers.run(jobs)
        for check in checks:
            check()

    def _read_batch(self, number: int, fill: bool, keep: bool) -> None:
        file, start, size, pieces = self._batches[number]
        data = self._kept.pop(number, None)
        if data is None:
            data = file.read(start, size)
            for offset, entry, key, _, _ in pieces:
                stored = data[offset - start : offset - start + entry.size]
                if not entry.dtype.size:
                    self._read_elements(file, key, entry, _reader(stored), None, None)
                elif mask(crc32c(stored)) != entry.crc:
                    raise _damaged(file, key, entry)
        if keep:
            self._kept[number] = data
        if not fill:
            return
        as_is = dtypes.STORED_AS_IS if self._order == "<" else {}
        for offset, entry, key, into, box in pieces:
            if into is None:
                continue
            dtype = into.dtype
            if box is None and dtype in as_is:
                into[...] = np.ndarray(entry.shape, dtype, data, offset - start)
                continue
            stored = data[offset - start : offset - start + entry.size]
            if entry.dtype.size:
                self._place(np.frombuffer(stored, np.uint8), entry, None, into, box)
            else:
                self._read_elements(file, key, entry, _reader(stored), into, box)

    def _spans(self, file: ReadFile, piece: Piece, into: Array | None) -> list[Job]:
        offset, entry, key, _, box = piece
        partial = functools.partial
        if not entry.dtype.size:

            def read(start: int, size: int) -> bytes:
                return file.read(offset + start, size)

            return [(entry.size, partial(self._read_elements, file, key, entry, read, into, box))]
        if into is not None and box is not None:
            full = regions.whole(entry.shape)
            if regions.intersect(box, full) == full:
                into, box = into[regions.index_of(full, box)], None
        if into is None or (
            box is None
            and self._order == "<"
            and into.dtype in dtypes.STORED_AS_IS
            and into.flags.c_contiguous
        ):
            memory = None if into is None else into.reshape(-1).view(np.uint8).data
            bounds = [(at, min(_SPAN, entry.size - at)) for at in range(0, entry.size, _SPAN)]
            return [
                (n, partial(self._read_span, file, offset + at, n, memory and memory[at : at + n]))
                for at, n in bounds
            ]
        jobs: list[Job] = []
        for slab in regions.slabs(entry.shape, self._slab // entry.dtype.size):
            size = regions.volume(slab) * entry.dtype.size
            jobs.append((size, partial(self._read_slab, file, offset, entry, slab, into, box)))
            offset += size
        return jobs

    def _read_span(self, file: ReadFile, offset: int, size: int, memory: memoryview | None) -> int:
        crc, step = 0, self._step
        scratch = None if memory else self._scratch_bytes(step).data
        for at in range(0, size, step):
            part = memory[at : at + step] if memory else scratch[: size - at]  # type: ignore[index]
            file.read_into(offset + at, part)
            crc = crc32c(part, crc)
        return crc

    def _read_slab(
        self, file: ReadFile, offset: int, entry: Entry, slab: Box, into: Array, box: Box | None
    ) -> int:
        raw = self._scratch_bytes(regions.volume(slab) * entry.dtype.size)
        crc = self._read_span(file, offset, raw.size, raw.data)
        self._place(raw, entry, slab, into, box)
        return crc

    def _scratch_bytes(self, size: int) -> Array:
        held: Array | None = getattr(self._scratch, "bytes", None)
        if held is None or held.size < size:
            held = self._scratch.bytes = np.empty(size, np.uint8)
        return held[:size]

    def _place(
        self, raw: Array, entry: Entry, slab: Box | None, into: Array, box: Box | None
    ) -> None:
        full = regions.whole(entry.shape)
        if (self._order == "<") != np.little_endian:
            unit = entry.dtype.size // (2 if entry.dtype.is_complex else 1)
            raw = raw.view(f"u{unit}").byteswap()
        values = raw.view(entry.dtype.dtype).reshape(regions.shape_of(slab or full))
        place(values, slab or full, into, box or full)

    def _read_elements(
        self,
        file: ReadFile,
        key: str,
        entry: Entry,
        read: Callable[[int, int], bytes],
        into: Array | None,
        box: Box | None,
    ) -> None:
        full, count = regions.whole(entry.shape), math.prod(entry.shape)
        common = None if into is None else regions.intersect(box or full, full)
        wanted = np.zeros(0, np.int64)
        if common is not None:
            wanted = np.arange(count).reshape(entry.shape)[regions.index_of(common)].reshape(-1)
        items: list[object] = []
        try:
            if entry.dtype is dtypes.STRING:
                strings, crc = elements.decode_strings(read, entry.size, count, wanted, self._order)
                items += strings
            else:
                variants, crc = elements.decode_variants(read(0, entry.size), count, self._order)
                items += (variants[i] for i in wanted)
        except (Malformed, DecodeError) as error:
            raise _damaged(file, key, entry, str(error)) from None
        if crc != entry.crc:
            raise _damaged(file, key, entry)
        if into is not None and common is not None:
            values = elements.object_array(items, len(items)).reshape(regions.shape_of(common))
            place(values, common, into, box or full)


def _reader(stored: bytes) -> Callable[[int, int], bytes]:
    return lambda start, size: stored[start : start + size]


def _store(results: list[int], position: int, job: Callable[[], int]) -> None:
    results[position] = job()


def _check_spans(file: ReadFile, piece: Piece, spans: list[Job], crcs: list[int]) -> None:
    total = 0
    for (size, _), crc in zip(spans, crcs, strict=True):
        total = checksum.join(total, crc, size)
    if mask(total) != piece[1].crc:
        raise _damaged(file, piece[2], piece[1])


def _damaged(
    file: ReadFile, key: str, entry: Entry, cause: str = "it fails its checksum"
) -> CorruptCheckpointError:
    where = f"bytes {entry.offset:,} to {entry.offset + entry.size:,}"
    return CorruptCheckpointError(f"{file.path}: tensor {key!r} ({where}) is damaged: {cause}")
