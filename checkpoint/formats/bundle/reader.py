"""Opening a V2 bundle, and finding the stored pieces that a read needs."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from checkpoint.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    storage_error,
    storage_errors,
)
from checkpoint.formats.bundle.index import INDEX_SUFFIX, Entry, data_path, open_index, read_index
from checkpoint.formats.bundle.table import is_table
from checkpoint.formats.common import checksum, diagnosis
from checkpoint.formats.common.mapped_reads import Checked, Extent
from checkpoint.formats.common.slices import overlapping
from checkpoint.formats.common.transfer import Piece, Transfer, stream
from checkpoint.formats.source import MAX_HELD_FILES, Source
from checkpoint.graph.keys import GRAPH_KEY
from checkpoint.graph.saved.dialect import SAVER_NAMES
from checkpoint.storage import ReadFile, Storage
from checkpoint.support.collector import collector_paused
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array, Read, describe

_MAX_ATTEMPTS = 1000


class Bundle(Source):
    has_checksums = is_native = True
    name_dialect = SAVER_NAMES

    def __init__(self, storage: Storage, prefix: str) -> None:
        super().__init__(storage, prefix)
        self._files: dict[int, ReadFile | OSError] = {}
        with storage_errors(f"read {prefix}{INDEX_SUFFIX}"):
            if not any(self._open_one_save() for _ in range(_MAX_ATTEMPTS)):
                raise StorageError(f"cannot read {prefix}: it is being replaced without pause")

    def _open_one_save(self) -> bool:
        """Open the index and its shards. They belong together if the index is still live after."""
        self.close()
        with contextlib.closing(open_index(self.storage, self.path)) as file:
            if not is_table(file):
                raise CorruptCheckpointError(diagnosis.not_a_table(file))
            self.index = index = read_index(file)
            shards = {entry.shard for entry in index.tensors.values() if not entry.slices}
            shards |= {entry.shard for entry in index.pieces.values()}
            self._files = {}
            # Opening a shard keeps its version readable. On an object store it does not, it costs
            # a request, and a rank needs few of the shards.
            for shard in sorted(shards)[: None if self.storage.tuning.cheap_to_open else 1]:
                self._open_shard(shard)
            return not file.replaced()

    def _open_shard(self, shard: int) -> ReadFile | OSError:
        try:
            hold = len(self._files) < MAX_HELD_FILES
            file = self.storage.open(self.data_path(shard), hold, fetch_whole=0)
            self._files[shard] = self._spool.around(file)
        except OSError as error:  # Only the tensors in this shard are lost.
            self._files[shard] = error.with_traceback(None)
        return self._files[shard]

    @property
    def tensors(self) -> dict[str, Entry]:
        return self.index.tensors

    @property
    def description(self) -> str:
        kind = "objects" if GRAPH_KEY in self.tensors else "named tensors"
        return f"{kind}, {self.index.shard_count} shards" if self.index.shard_count > 1 else kind

    def stored_size(self, key: str) -> int:
        if self.info(key).dtype.size:
            return super().stored_size(key)
        entry = self.tensors[key]
        pieces = (self.index.pieces.get((key, extents)) for extents in entry.slices)
        return entry.size + sum(piece.size for piece in pieces if piece)

    def identity(self) -> bytes:
        entries = (*self.index.tensors.values(), *self.index.pieces.values())
        return b"%d" % sum(entry.crc * position for position, entry in enumerate(entries, 1))

    def data_path(self, shard: int) -> str:
        return data_path(self.path, shard, self.index.shard_count)

    def close(self) -> None:
        super().close()
        for file in self._files.values():
            if isinstance(file, ReadFile):
                file.close()

    def check_readable(self, key: str, box: Box | None) -> None:
        self._locate([Read(key, None, box)])

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        transfer = self._transfer(reads)
        workers.expect(transfer.size)
        transfer.run(workers, fill=True)

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        transfer = self._transfer(reads)
        workers.expect(2 * transfer.size)
        self._spool.is_keeping = True
        transfer.run(workers, fill=False)

        def fill() -> None:
            self._spool.is_keeping = False
            transfer.run(workers, fill=True)

        return fill

    def _transfer(self, reads: Sequence[Read]) -> Transfer:
        # On a disk the shards are open already, so this is all work in memory.
        with collector_paused() if self.storage.tuning.cheap_to_open else contextlib.nullcontext():
            return Transfer(self.storage.tuning, self._locate(reads), self.index.big_endian)

    def extent(self, key: str) -> Extent | None:
        entry = self.tensors[key]
        is_as_in_memory = entry.dtype.size and self.index.big_endian != np.little_endian
        if entry.slices or not (is_as_in_memory and entry.size):
            return None
        self.check_readable(key, None)
        within = Checked(entry.offset, entry.size, entry.crc, checksum.MASKED)
        return Extent(self.shard_file(entry.shard, key), entry.offset, None, within)

    def chunks(self, key: str) -> Iterator[Array]:
        self.check_readable(key, None)
        entry = self.tensors[key]
        if entry.slices or self.index.big_endian or not entry.dtype.size:
            return super().chunks(key)
        return stream(self.shard_file(entry.shard, key), key, entry)

    def _locate(self, reads: Sequence[Read]) -> dict[ReadFile, list[Piece]]:
        """Return the pieces to read from each file, having checked them against its size."""
        by_shard: dict[int, list[Piece]] = collections.defaultdict(list)
        tensors = self.index.tensors
        for key, into, box in reads:
            if key not in tensors:
                self.info(key)
            entry = tensors[key]
            if entry.slices:
                for piece, part in self._slices(key, entry, box):
                    by_shard[piece.shard].append((piece.offset, piece, key, into, part))
            elif box is None or regions.volume(box):
                by_shard[entry.shard].append((entry.offset, entry, key, into, box))
        located = {}
        for shard, pieces in sorted(by_shard.items()):
            file = self.shard_file(shard, pieces[0][2])
            for offset, entry, key, _, _ in pieces:
                size, width = entry.size, entry.dtype.size
                if not width or size != width * math.prod(entry.shape) or offset < 0:
                    self._check_unusual(key, entry)
                if offset + size > file.size:
                    raise CorruptCheckpointError(diagnosis.too_short(file, key, offset + size))
            located[file] = pieces
        return located

    def _check_unusual(self, key: str, entry: Entry) -> None:
        if entry.dtype.as_datatype_enum not in dtypes.BY_NUMBER:
            raise CorruptCheckpointError(f"{self._subject(key)} has dtype {entry.dtype}")
        least = math.prod(entry.shape) + (4 if entry.dtype is dtypes.STRING else 0)
        if entry.dtype.size or entry.offset < 0 or entry.size < least:
            raise CorruptCheckpointError(
                f"{self._subject(key)} is damaged: {describe(entry.dtype, entry.shape)} "
                f"cannot be the {entry.size:,} bytes at offset {entry.offset:,}"
            )

    def _slices(self, key: str, entry: Entry, box: Box | None) -> Iterator[tuple[Entry, Box]]:
        wanted = regions.whole(entry.shape) if box is None else box
        boxes = [regions.box_of(extents, entry.shape) for extents in entry.slices]
        claimed: collections.Counter[int] = collections.Counter()
        for i in overlapping(boxes, wanted, entry.shape, self._subject(key)):
            piece = self.index.pieces.get((key, entry.slices[i]))
            if (
                piece is None
                or piece.slices
                or piece[:2] != (entry.dtype, regions.shape_of(boxes[i]))
            ):
                raise CorruptCheckpointError(
                    f"{self._subject(key)} is damaged: the entry of its slice "
                    f"{regions.describe_box(boxes[i])} is missing or has another dtype or shape"
                )
            # Slices that all point at the same bytes could otherwise claim any amount of memory.
            claimed[piece.shard] += piece.size
            file = self.shard_file(piece.shard, key)
            if claimed[piece.shard] > file.size:
                raise CorruptCheckpointError(diagnosis.too_short(file, key, claimed[piece.shard]))
            yield piece, regions.relative(wanted, boxes[i])

    def shard_file(self, shard: int, key: str) -> ReadFile:
        file = self._files.get(shard) or self._open_shard(shard)
        if isinstance(file, FileNotFoundError):
            raise CheckpointNotFoundError(
                f"{self.data_path(shard)} is missing: it is the shard that holds tensor {key!r}"
            )
        if isinstance(file, OSError):
            raise storage_error(f"read {self.data_path(shard)}", file)
        return file

    def _subject(self, key: str) -> str:
        return f"{self.path}{INDEX_SUFFIX}: tensor {key!r}"
