"""Moving the bytes of stored tensors into arrays, with every checksum checked."""

from __future__ import annotations

import collections
import functools
import io
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from operator import itemgetter

import numpy as np
from google.protobuf.message import DecodeError

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.bundle import elements
from checkpoint.formats.bundle.index import Entry
from checkpoint.formats.common import checksum
from checkpoint.formats.common.checksum import crc32c, mask
from checkpoint.formats.common.slices import place
from checkpoint.formats.common.wire import Malformed
from checkpoint.storage import ReadFile
from checkpoint.storage.interface import Cache, Tuning
from checkpoint.support.cleanup import always, guarded
from checkpoint.support.workers import Job, Workers
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import CHUNK, Array

_MAPPED_AT_ONCE = 1 << 25  # Bytes, by all threads together. Each maps an aligned window.
_MAPPED_STEP = 1 << 21
# Checked bytes up to this total stay in memory, so that they need not be read a second time.
_KEEP_BUDGET = 1 << 24
_WORTH_MAPPING = 1 << 20
_TINY = 1 << 10  # Python's work for a tensor of this size takes longer than a disk's.
_MAX_LEASES = 32  # Each leased file takes two more descriptors.

# A stored tensor or slice to read: its offset, entry and key, the target array, and the box that
# the target covers. The box is relative to the piece and may reach beyond it; None is all of it.
Piece = tuple[int, Entry, str, Array | None, Box | None]


class Span:
    """Consecutive bytes of one piece, where they go, and their checksum once they are read."""

    __slots__ = ("crc", "memory", "offset", "size")

    def __init__(self, offset: int, size: int, memory: Array | None) -> None:
        self.offset, self.size, self.memory, self.crc = offset, size, memory, 0


class Transfer:
    """The reads of one request, in file order: small tensors in batches, large ones in spans."""

    def __init__(
        self,
        tuning: Tuning,
        pieces: dict[ReadFile, list[Piece]],
        big_endian: bool,
        scheme: checksum.Scheme = checksum.MASKED,
    ) -> None:
        self._scheme = scheme
        self._order = ">" if big_endian else "<"
        self._step = tuning.read_step
        self._slab = tuning.scratch_size
        self._batches: list[tuple[ReadFile, int, int, list[Piece]]] = []
        self._large: list[tuple[ReadFile, Piece]] = []
        self._kept: dict[int, bytes] = {}
        self._scratch = threading.local()
        # By thread, the file that it is reading and its access to that file's cached pages.
        self._caches: dict[int, tuple[ReadFile, Cache]] = {}
        # By file, a cache whose lease proves that nobody has written to it since the first pass.
        self._leases: dict[ReadFile, Cache] = {}
        # By span, the first pass's checksums.
        self._crcs: dict[tuple[ReadFile, int, int], int] = {}
        self._window, self._in_streams = 0, False
        self.size = 0
        for file, in_file in pieces.items():
            in_file.sort(key=itemgetter(0))
            self._arrange(file, in_file, tuning)
        # Threads would only take turns at such work.
        is_tiny = not self._large and self.size <= _TINY * sum(map(len, pieces.values()))
        self._in_one_thread = is_tiny and tuning.cheap_to_open

    def _arrange(self, file: ReadFile, pieces: list[Piece], tuning: Tuning) -> None:
        gap, limit, small = tuning.read_gap, tuning.batch_size, tuning.small_read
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
        """Verify everything, and with `fill` copy it too.

        A run without `fill` keeps its leases, so a run with `fill` must follow it.
        """
        is_last = True
        try:
            if not self._window:
                self._take_leases(workers)
            self._run(workers, fill)
            is_last = fill
        finally:
            if is_last:
                self._release_leases()

    def _take_leases(self, workers: Workers) -> None:
        large = [(file, piece) for file, piece in self._large if piece[1].size >= _WORTH_MAPPING]
        for file in itertools.islice(dict.fromkeys(file for file, _ in large), _MAX_LEASES):
            self._leases[file] = file.cache()
            always(self._leases[file].close)  # In case the second pass never comes.
        is_cold = any(self._lacks(file, piece[0], piece[1].size) for file, piece in large)
        self._in_streams = is_cold
        threads = workers.streams if is_cold else workers.threads
        self._window = max(_MAPPED_AT_ONCE >> (threads - 1).bit_length(), self._slab)

    def _lacks(self, file: ReadFile, offset: int, size: int) -> bool:
        return file in self._leases and self._leases[file].lacks(offset, size)

    def _release_leases(self) -> None:
        for lease in self._leases.values():
            lease.close()

    @guarded
    def _run(self, workers: Workers, fill: bool) -> None:
        jobs: list[Job] = []
        spans: dict[tuple[ReadFile, int], list[Span]] = collections.defaultdict(list)
        checks: list[tuple[ReadFile, Piece, list[Span]]] = []
        window = self._window
        for file, piece in self._large:
            offset, entry, key, into, box = piece
            into = into if fill else None
            if not entry.dtype.size:
                read = functools.partial(_read_from, file, offset)
                job = functools.partial(self._read_elements, file, key, entry, read, into, box)
                jobs.append((entry.size, job))
                continue
            parts = self._direct_spans(entry, into, box, window)
            for span in parts or ():
                spans[file, span.offset // window].append(span)
            if parts is None and into is not None:
                parts = self._slab_spans(file, entry, into, box, jobs)
            checks.append((file, piece, parts or []))
        # Spans in the page cache go first, because reading the others may evict them.
        cold: list[Job] = []
        for (file, _), together in spans.items():
            size, last = sum(span.size for span in together), together[-1]
            is_cold = self._lacks(file, last.offset, last.size)
            job = functools.partial(self._read_spans, file, together, not is_cold)
            (cold if is_cold else jobs).append((size, job))
        late: list[Job] = []
        budget = 0 if fill else _KEEP_BUDGET
        for number, (_, _, size, _) in enumerate(self._batches):
            budget -= size
            # Small reads ahead of the streams would break up the file's huge pages.
            job = functools.partial(self._read_batch, number, fill, budget >= 0)
            (late if cold else jobs).append((size, job))
        always(self._close_caches)
        try:
            workers.run(jobs, in_order=self._in_one_thread)
            workers.run(cold, in_streams=self._in_streams)
            workers.run(late)
        finally:
            self._close_caches()
        for file, (_, entry, key, _, _), parts in checks:
            crcs = {(file, span.offset, span.size): span.crc for span in parts}
            if crcs and crcs.items() <= self._crcs.items():
                continue  # The first pass has already verified these checksums.
            crc = 0
            for span in parts:
                crc = self._scheme.join(crc, span.crc, span.size)
            if self._scheme.as_stored(crc) != entry.crc:
                raise _damaged(file, key, entry)
            self._crcs |= {} if fill else crcs

    def _close_caches(self) -> None:
        for _, cache in self._caches.values():
            cache.close()
        self._caches.clear()

    def _read_batch(self, number: int, fill: bool, keep: bool) -> None:
        file, start, size, pieces = self._batches[number]
        data = self._kept.pop(number, None)
        if data is None:
            data, (update, _, as_stored) = file.read(start, size), self._scheme
            for offset, entry, key, _, _ in pieces:
                stored = data[offset - start : offset - start + entry.size]
                if not entry.dtype.size:
                    self._read_elements(file, key, entry, _reader(stored), None, None)
                elif as_stored(update(stored, 0)) != entry.crc:
                    raise _damaged(file, key, entry)
        if keep:
            self._kept[number] = data
        if not fill:
            return
        source, dtype, is_as_stored = io.BytesIO(data), None, False
        for offset, entry, key, into, box in pieces:
            if into is None:
                continue
            if into.dtype is not dtype:
                dtype = into.dtype
                is_as_stored = self._order == "<" and dtypes.stored_as_is(dtype) is not None
            if box is None and is_as_stored:
                # For numpy's own types, a copy of bytes takes a third of an assignment's time.
                if dtype.isbuiltin == 1 and into.flags.carray and into.nbytes == entry.size:
                    source.seek(offset - start)
                    source.readinto(into)  # type: ignore[arg-type]
                else:
                    into[...] = np.ndarray(entry.shape, dtype, data, offset - start)
                continue
            stored = data[offset - start : offset - start + entry.size]
            if entry.dtype.size:
                self._place(np.frombuffer(stored, np.uint8), entry, None, into, box)
            else:
                self._read_elements(file, key, entry, _reader(stored), into, box)

    def _direct_spans(
        self, entry: Entry, into: Array | None, box: Box | None, window: int
    ) -> list[Span] | None:
        """Cut a piece at the windows of the file. None if it cannot go straight to `into`."""
        memory = None
        if into is not None:
            if box is not None:
                full = regions.whole(entry.shape)
                if regions.intersect(box, full) != full:
                    return None
                into = into[regions.index_of(full, box)]
            as_stored = self._order == "<" and dtypes.stored_as_is(into.dtype)
            if not (as_stored and into.flags.c_contiguous):
                return None
            memory = into.reshape(-1).view(np.uint8)
        cuts = [0, *range(window - entry.offset % window, entry.size, window), entry.size]
        return [
            Span(entry.offset + start, stop - start, None if memory is None else memory[start:stop])
            for start, stop in itertools.pairwise(cuts)
        ]

    def _slab_spans(
        self, file: ReadFile, entry: Entry, into: Array, box: Box | None, jobs: list[Job]
    ) -> list[Span]:
        """Add jobs that read a piece through scratch memory, one slab each."""

        def read(span: Span, slab: Box) -> None:
            span.memory = self._scratch_bytes(span.size)
            self._read_spans(file, [span])
            self._place(span.memory, entry, slab, into, box)
            span.memory = None

        spans, offset = [], entry.offset
        for slab in regions.slabs(entry.shape, self._slab // entry.dtype.size):
            spans.append(Span(offset, regions.volume(slab) * entry.dtype.size, None))
            jobs.append((spans[-1].size, functools.partial(read, spans[-1], slab)))
            offset += spans[-1].size
        return spans

    def _read_spans(self, file: ReadFile, spans: list[Span], was_cached: bool = False) -> None:
        start, stop = spans[0].offset, max(span.offset + span.size for span in spans)
        # Cached bytes without a checksum are touched only once, so mapping them first costs more
        # than it saves.
        is_only_copied = was_cached and file in self._leases and self._scheme is checksum.UNCHECKED
        is_mapped = stop - start >= _WORTH_MAPPING and not is_only_copied
        cache = self._cache_of(file) if is_mapped else Cache()
        with cache.view(start, stop - start) as cached:
            step = self._step if cached is None else _MAPPED_STEP
            # Pages that the first pass checked need no second checksum while the lease holds.
            # Checking the lease also releases it if a writer is waiting.
            is_as_checked = file in self._leases and self._leases[file].is_unchanged()
            is_as_checked &= was_cached and cached is not None and not cache.has_read_the_disk
            for span in spans:
                known = self._crcs.get((file, span.offset, span.size)) if is_as_checked else None
                if known is not None and cached is not None and span.memory is not None:
                    first, span.crc = span.offset - start, known
                    np.positive(cached[first : first + span.size], out=span.memory)
                    continue
                if is_only_copied and span.memory is not None:
                    file.read_into(span.offset, span.memory.data)
                    continue
                for at in range(0, span.size, step):
                    size, offset = min(step, span.size - at), span.offset + at
                    target = None if span.memory is None else span.memory[at : at + size]
                    if cached is None:
                        part = (self._scratch_bytes(size) if target is None else target).data
                        file.read_into(offset, part)
                    else:
                        part = cached[offset - start : offset - start + size]
                    span.crc = self._scheme.update(part, span.crc)
                    if cached is not None and target is not None:
                        # A ufunc does the copy, because on AMD memcpy is slow if alignments differ.
                        np.positive(part, out=target)

    def _cache_of(self, file: ReadFile) -> Cache:
        last, cache = self._caches.get(threading.get_ident(), (None, Cache()))
        if last is not file:
            cache.close()
            self._caches[threading.get_ident()] = file, (cache := file.cache())
        return cache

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


def stream(file: ReadFile, key: str, entry: Entry) -> Iterator[Array]:
    """Yield a little-endian tensor in chunks. The last comes only if the checksum holds."""
    crc, step = 0, CHUNK * entry.dtype.size
    for start in range(0, entry.size, step):
        data = file.read(entry.offset + start, min(step, entry.size - start))
        crc = crc32c(data, crc)
        if start + step >= entry.size and mask(crc) != entry.crc:
            raise _damaged(file, key, entry)
        yield np.frombuffer(data, np.uint8).view(entry.dtype.dtype)


def _reader(stored: bytes) -> Callable[[int, int], bytes]:
    return lambda start, size: stored[start : start + size]


def _read_from(file: ReadFile, offset: int, start: int, size: int) -> bytes:
    return file.read(offset + start, size)


def _damaged(
    file: ReadFile, key: str, entry: Entry, cause: str = "it fails its checksum"
) -> CorruptCheckpointError:
    if file.replaced():
        cause += ", or the file was replaced while it was being read"
    where = f"bytes {entry.offset:,} to {entry.offset + entry.size:,}"
    return CorruptCheckpointError(f"{file.path}: tensor {key!r} ({where}) is damaged: {cause}")
