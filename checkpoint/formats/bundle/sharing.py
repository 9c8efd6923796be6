"""Incremental saves, which reuse data files of an earlier save instead of writing them again.

The new index names only the unchanged tensors in such a file. The changed ones remain there as dead
bytes, and are written to a new file. A file with dead bytes is shared only if those are known to be
this run's. docs/runs.md describes what users can rely on.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs
import numpy as np

from checkpoint.errors import CheckpointError, UsageError
from checkpoint.formats.bundle.finite_check import FiniteCheck
from checkpoint.formats.bundle.index import Entry, Index
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.series import Member, Series
from checkpoint.formats.bundle.shard_writer import known_size, list_slice, record_entry, write_shard
from checkpoint.formats.bundle.shards import Item, split_into_shards
from checkpoint.formats.bundle.stored_digests import (
    StoredDigests,
    digests_in,
    masked_crc,
    read_back,
    remember,
)
from checkpoint.formats.common.checksum import crc32c
from checkpoint.storage import ReadFile, Storage
from checkpoint.support.phrases import printable
from checkpoint.support.workers import Workers
from checkpoint.tensor import digests, tensors
from checkpoint.tensor.tensors import Array, Lazy

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

_WORTH_A_FILE = 1 << 12
_WORTH_SAMPLING = 1 << 20
_MOST_SHARED_FILES = 32
_LARGE = 1 << 18


@attrs.define
class Shared:
    """A data file of the earlier save, and the items that seem to be in it unchanged."""

    file: ReadFile
    known: StoredDigests
    series: Series
    entries: dict[int, Entry] = attrs.field(factory=dict)  # By the item's position in the save.

    @property
    def live_size(self) -> int:
        return sum(entry.size for entry in self.entries.values())


class Shard(NamedTuple):
    """One data file of the new save. If `shared` cannot be used after all, `items` are written."""

    items: list[Item]
    shared: Shared | None = None


def plan_shards(
    storage: Storage,
    member: Member | None,
    whole: list[list[Item]],
    options: CheckpointOptions,
    held: contextlib.ExitStack,
) -> list[Shard]:
    """Plan the data files of a save, sharing those of an earlier one where that pays.

    `member` is given if the save is incremental. `whole` has the shards to write if it is not.
    `held` keeps the earlier save open.
    """
    if member is None or not any(whole) or not storage.can_share:
        return list(map(Shard, whole))
    items, series = [item for shard in whole for item in shard], member.series
    callback, limit = options.experimental_sharding_callback, options.max_shard_size
    if callback is not None:
        raise UsageError("incremental chooses the data files, so it takes no sharding callback")
    shared: list[Shared] = []
    steady = set(range(len(items)))  # With nothing to compare with, any item may prove unchanged.
    try:
        earlier = series.earlier(storage) if series.is_worth_trying() else None
        bundle = held.enter_context(Bundle(storage, earlier.prefix)) if earlier else None
        files = _matching_entries(bundle, items, series) if bundle else []
    except (CheckpointError, OSError):  # The new save does not depend on the earlier one.
        earlier = bundle = None
    if earlier and bundle and not bundle.index.big_endian:
        workers = Workers(attrs.evolve(options, progress=None), storage.tuning.threads)
        shared, steady = _compare(bundle, files, items, limit, earlier.is_of_this_run, workers)
    taken = {position for each in shared for position in each.entries}
    # What did not change gets files of its own, which the next save can then share.
    cold = [items[position] for position in sorted(steady - taken)]
    if known_size(cold) < _WORTH_A_FILE:
        cold, steady = [], taken
    hot = [item for position, item in enumerate(items) if position not in steady]
    # A small value that changes now and then must not cost the large ones their file.
    large = [item for item in cold if known_size([item]) > _LARGE]
    small = [item for item in cold if known_size([item]) <= _LARGE]
    new = filter(None, (large, small, hot))
    return [
        *(Shard([items[position] for position in each.entries], each) for each in shared),
        *(Shard(each) for group in new for each in split_into_shards(group, limit)),
    ]


def _compare(
    bundle: Bundle,
    files: list[Shared],
    items: Sequence[Item],
    limit: int | None,
    allows_dead_bytes: bool,
    workers: Workers,
) -> tuple[list[Shared], set[int]]:
    """Return the files to share, and the positions of all items that seem not to have changed."""
    hashed: dict[int, bytes] = {}

    def keep_unchanged(chosen: Sequence[Shared]) -> None:
        """Keep the entries whose digest matches, and those whose stored digest is not yet known."""
        known = {p: s.known.of(entry) for s in chosen for p, entry in s.entries.items()}
        new = [position for position in known if known[position] and position not in hashed]
        hashed.update(
            zip(new, digests.digests_of((items[p][:2] for p in new), workers), strict=True)
        )
        for each in chosen:
            each.entries = {p: e for p, e in each.entries.items() if hashed.get(p) == known[p]}

    keep_unchanged(files)
    for each in files if bundle.storage.tuning.cheap_to_open else ():
        each.entries = {
            position: entry
            for position, entry in each.entries.items()
            if position in hashed or not _begins_differently(items[position][1], entry, each.file)
        }
    # A different CRC proves a change without reading the file. An equal one proves nothing.
    unknown = [(each, p) for each in files for p in each.entries if p not in hashed]
    crcs = digests.over_slabs((items[p][:2] for _, p in unknown), _crc_and_size, workers)
    for (each, position), pieces in zip(unknown, crcs, strict=True):
        if masked_crc(pieces) != each.entries[position].crc:
            del each.entries[position]
    steady = {position for each in files for position in each.entries}
    total = known_size(items)

    def is_allowed(each: Shared) -> bool:
        return bool(each.entries) and (allows_dead_bytes or each.live_size == each.file.size)

    chosen = [each for each in files if is_allowed(each) and _is_worth_sharing(each, total, limit)]
    chosen = sorted(chosen, key=lambda each: -each.live_size)[:_MOST_SHARED_FILES]
    chosen = [each for each in chosen if _is_sound(each, bundle, workers)]
    keep_unchanged(chosen)
    return list(filter(is_allowed, chosen)), steady


def _begins_differently(value: Array | Lazy, entry: Entry, file: ReadFile) -> bool:
    """Compare a large tensor's first elements with the file's.

    Training changes nearly every element, so this usually saves a pass over the whole tensor.
    """
    if entry.size < _WORTH_SAMPLING or isinstance(value, Lazy):
        return False
    start = tensors.stored_bytes(np.asarray(value.flat[:64])).tobytes()
    with contextlib.suppress(CheckpointError):
        return file.read(entry.offset, len(start)) != start
    return False


def _crc_and_size(data: Array) -> tuple[int, int]:
    return crc32c(data.data), data.size


def _matching_entries(bundle: Bundle, items: Sequence[Item], series: Series) -> list[Shared]:
    """Find the entries that have the name, the dtype and the shape of an item."""
    index, most_shares = bundle.index, series.shares_between_checks(bundle.storage)
    files: dict[int, Shared | None] = {}
    for position, (name, value, part) in enumerate(items):
        entry = index.pieces.get((name, part.extents)) if part else index.tensors.get(name)
        if not entry or entry.slices or entry[:2] != (tensors.dtype_of(value), value.shape):
            continue
        if entry.shard not in files:
            files[entry.shard] = None
            with contextlib.suppress(CheckpointError):
                file = bundle.shard_file(entry.shard, name)
                files[entry.shard] = Shared(file, digests_in(file, most_shares), series)
        shared, size = files[entry.shard], entry.dtype.size * math.prod(entry.shape)
        if shared and 0 < size == entry.size and 0 <= entry.offset <= shared.file.size - size:
            shared.entries[position] = entry
    return list(filter(None, files.values()))


def _is_worth_sharing(shared: Shared, total: int, limit: int | None) -> bool:
    """Tell whether a file has enough live bytes, and few enough dead ones, to be shared.

    Dead bytes take room for as long as the file is shared, and go along in every copy.
    """
    live, dead = shared.live_size, shared.file.size - shared.live_size
    is_lean = dead <= live or dead <= min(total // 50, 16 * live)
    return live >= _WORTH_A_FILE and is_lean and shared.file.size <= (limit or math.inf)


def _is_sound(shared: Shared, bundle: Bundle, workers: Workers) -> bool:
    unread = [entry for entry in shared.entries.values() if not shared.known.of(entry)]
    try:
        if read_back(shared.file, unread, shared.known, bundle.storage.tuning, workers):
            return True
        problem = "is damaged" if not shared.file.replaced() else None
    except CheckpointError as error:
        problem = f"cannot be read ({error})"
    if problem:
        # Log it: a Python warning can be turned into an error, which would abort the only intact
        # save.
        logging.getLogger("checkpoint").warning(
            "%s %s, which affects every save that shares it. This save writes its tensors afresh",
            printable(shared.file.path),
            problem,
        )
    return False


def store_shard(
    storage: Storage,
    path: str,
    number: int,
    shard: Shard,
    index: Index,
    workers: Workers,
    check: FiniteCheck | None,
) -> None:
    """Make `path` the data file of this number, and add its entries to `index`."""
    shared = shard.shared
    if shared is None or not _share(storage, shared, path):
        return write_shard(storage, path, number, shard.items, index, workers, check)
    if check:
        check.add_unwritten(shard.items, Workers(threads=workers.threads))
    for (name, _, part), entry in zip(shard.items, shared.entries.values(), strict=True):
        list_slice(index, name, part, entry)
        record_entry(index, name, part, entry._replace(shard=number))
    workers.advance(shared.live_size)


def _share(storage: Storage, shared: Shared, path: str) -> bool:
    with contextlib.suppress(FileNotFoundError):  # Another process may be deleting old saves.
        is_linked = storage.share(shared.file.path, path)
        if shared.series.note_link(is_linked):
            logging.getLogger("checkpoint").warning(
                "a link to %s was refused, so this save writes its tensors afresh. Later saves "
                "try again",
                printable(shared.file.path),
            )
        if is_linked and not shared.file.replaced():
            shared.known.shares += 1
            with contextlib.closing(storage.open(path, fetch_whole=0)) as file:
                remember(file, shared.known)
            return True
    # The path may be a link to another save's file, which a write would damage.
    storage.remove(path)
    return False
