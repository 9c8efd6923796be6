"""An in-memory cache of the digests of the tensors in data files.

No digest is stored on disk. Each is computed from the file's own bytes, after they pass their
checksum. So a file is checked before it is first shared, after every restart, whenever its
modification time has changed, and when its series says that a check is due.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence

import attrs
import numpy as np

from checkpoint.formats.bundle.index import Entry
from checkpoint.formats.common import checksum
from checkpoint.storage import ReadFile
from checkpoint.storage.interface import Tuning
from checkpoint.support.workers import Workers
from checkpoint.tensor import digests, regions

_MOST_FILES = 256


@attrs.define
class StoredDigests:
    by_place: dict[tuple[int, int, int], bytes] = attrs.field(factory=dict)
    shares: int = 0

    def of(self, entry: Entry) -> bytes | None:
        return self.by_place.get(_place(entry))


_known: dict[Hashable, StoredDigests] = {}  # By the file's version, the least recently used first.


def _place(entry: Entry) -> tuple[int, int, int]:
    return entry.offset, entry.size, entry.crc


def digests_in(file: ReadFile, most_shares: int) -> StoredDigests:
    """Return the digests known for a file, or none if the file is due to be checked again."""
    found = _known.pop(file.version, None) or StoredDigests()
    if found.shares >= most_shares:
        found = StoredDigests()
    remember(file, found)
    return found


def remember(file: ReadFile, known: StoredDigests) -> None:
    _known[file.version] = known
    for version in list(_known)[:-_MOST_FILES]:
        _known.pop(version, None)


def read_back(
    file: ReadFile, entries: Sequence[Entry], known: StoredDigests, tuning: Tuning, workers: Workers
) -> bool:
    """Add the digests of `entries` to `known`. Returns False if any fails its checksum."""
    if entries:
        file.drop_from_cache()  # The page cache would hide damage on the disk.
    slabs = {entry: list(_slabs(entry)) for entry in entries}
    batches: list[list[tuple[int, int]]] = []
    for offset, size in sorted({slab for each in slabs.values() for slab in each}):
        is_near = batches and offset - sum(batches[-1][-1]) <= tuning.read_gap
        if not is_near or offset + size - batches[-1][0][0] > tuning.scratch_size:
            batches.append([])
        batches[-1].append((offset, size))
    sums: dict[tuple[int, int], tuple[int, bytes]] = {}
    scratch = threading.local()

    def read(batch: list[tuple[int, int]]) -> None:
        start, stop = batch[0][0], max(map(sum, batch))
        if len(getattr(scratch, "bytes", b"")) < stop - start:
            scratch.bytes = np.empty(stop - start, np.uint8).data
        file.read_into(start, scratch.bytes[: stop - start])
        for offset, size in batch:
            data = scratch.bytes[offset - start : offset - start + size]
            sums[offset, size] = checksum.crc32c(data), digests.slab_hash(data)

    jobs = [(sum(batch[-1]) - batch[0][0], functools.partial(read, batch)) for batch in batches]
    workers.run(jobs, in_streams=tuning.cheap_to_open)
    if any(masked_crc((sums[s][0], s[1]) for s in each) != e.crc for e, each in slabs.items()):
        known.by_place.clear()
        return False
    for entry, each in slabs.items():
        known.by_place[_place(entry)] = digests.joined(sums[slab][1] for slab in each)
    return True


def masked_crc(pieces: Iterable[tuple[int, int]]) -> int:
    """Return a tensor's masked checksum, given the CRC and the size of each piece."""
    return checksum.mask(functools.reduce(lambda crc, piece: checksum.join(crc, *piece), pieces, 0))


def _slabs(entry: Entry) -> Iterator[tuple[int, int]]:
    offset = entry.offset
    for box in digests.slabs_of(entry.shape, entry.dtype.size):
        yield offset, (size := regions.volume(box) * entry.dtype.size)
        offset += size
