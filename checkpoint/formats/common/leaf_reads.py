"""`LeafSource`: reading the tensors of a format that describes each with a `Leaf`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from checkpoint.errors import CorruptCheckpointError, storage_errors
from checkpoint.formats.bundle.index import Entry
from checkpoint.formats.bundle.reader import MAX_HELD_FILES
from checkpoint.formats.common import checksum
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.common.transfer import Piece, Transfer
from checkpoint.formats.leaves import Block, Leaf, View
from checkpoint.formats.source import Source, place
from checkpoint.storage import ReadFile, Storage
from checkpoint.storage.interface import Tuning
from checkpoint.storage.spool import Spool
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import CHUNK, Array, Read


class LeafSource(Source):
    has_checksums = False

    def __init__(self, storage: Storage, path: str) -> None:
        self.path, self.storage, self.threads = path, storage, storage.tuning.threads
        self.leaves: dict[str, Leaf] = {}
        self._files: list[ReadFile] = []
        self._spool = Spool(storage.tuning)

    @property
    def tensors(self) -> dict[str, Leaf]:
        return self.leaves

    def open_file(self, path: str) -> ReadFile:
        """Open a file for as long as this source is open."""
        with storage_errors(f"read {path}"):
            file = self.storage.open(path, hold=len(self._files) < MAX_HELD_FILES)
        self._files.append(self._spool.around(file))
        return self._files[-1]

    def close(self) -> None:
        self._spool.close()
        for file in self._files:
            file.close()

    def stored_size(self, key: str) -> int:
        size, leaf = super().stored_size(key), self.leaves[key]
        is_text = leaf.dtype is dtypes.STRING
        return sum(map(len, self.read(key).flat)) if is_text else size

    def check_readable(self, key: str, box: Box | None) -> None:
        self._parts(key, box)

    def _parts(self, key: str, box: Box | None) -> list[tuple[Leaf, Box]]:
        self.info(key)
        leaf = self.leaves[key]
        if leaf.problem:
            raise CorruptCheckpointError(
                f"{self.path}: cannot read {key!r}: {leaf.problem:.200}. "
                "Exclude it to read the rest"
            )
        wanted = regions.whole(leaf.shape) if box is None else box
        return leaf.parts(wanted, f"{self.path}: tensor {key!r}") if regions.volume(wanted) else []

    def blank(self, key: str, box: Box | None = None) -> Read:
        self.check_readable(key, box)  # It has more to say of a tensor than that its dtype is odd.
        return super().blank(key, box)

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        work = self._work(reads)
        workers.expect(work.size(only_checked=False))
        work.run(workers, only_checking=False)

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        work = self._work(reads)
        workers.expect(work.size(only_checked=True) + work.size(only_checked=False))
        self._spool.is_keeping = True
        work.run(workers, only_checking=True)

        def fill() -> None:
            self._spool.is_keeping = False
            work.run(workers, only_checking=False)

        return fill

    def _work(self, reads: Sequence[Read]) -> _Work:
        work = _Work(self.path)
        for key, into, box in reads:
            leaf = self.leaves.get(key)
            if box is None and isinstance(leaf, View) and leaf.span and not leaf.problem:
                work.add(key, leaf, into, None)  # Most reads are these, and need no regions.
                continue
            for part, at in self._parts(key, box):
                is_whole = box is None and part is leaf
                wanted = regions.whole(self.leaves[key].shape) if box is None else box
                work.add(key, part, into, None if is_whole else regions.relative(wanted, at))
        work.arrange(self.storage.tuning)
        return work

    def chunks(self, key: str) -> Iterator[Array]:
        self.check_readable(key, None)
        leaf = self.leaves[key]
        if isinstance(leaf, View) and leaf.is_stored_plainly and not leaf.big_endian:
            return _stream(key, leaf)
        return super().chunks(key)


class _Work:
    """Plainly stored bytes go through transfers, straight to their targets. The rest is loaded."""

    def __init__(self, path: str) -> None:
        self._path = path
        # By byte order, and by whether each piece has a checksum of its own.
        self._pieces: dict[tuple[bool, bool], dict[ReadFile, list[Piece]]] = {}
        self._transfers: list[tuple[Transfer, bool]] = []
        self._blocks: dict[Block, str] = {}  # Those to check whole, each with a tensor in it.
        self._loads: list[tuple[str, Leaf, Array | None, Box | None]] = []
        self._unchecked_files: set[ReadFile] = set()

    def add(self, key: str, part: Leaf, into: Array | None, box: Box | None) -> None:
        """`box` is the region of `part` that `into` stands for, and may reach beyond it."""
        if not isinstance(part, View):
            if part.file is not None:
                self._unchecked_files.add(part.file)
            return self._loads.append((key, part, into, box))
        block = part.block
        is_checked = block.crc is not None and part.is_stored_plainly and part.span == block.size
        if not is_checked:
            self._blocks.setdefault(block, key)
            self._unchecked_files.add(block.file)
        if not part.is_stored_plainly:
            return self._loads.append((key, part, into, box))
        offset, shape = block.offset + part.start, part.shape
        if box and not is_checked:  # Without a checksum, only the rows that are wanted are read.
            first, last = max(box[0][0], 0), min(box[0][1], shape[0])
            offset += first * part.dtype.nbytes(shape[1:])
            shape = (last - first, *shape[1:])
            box = ((box[0][0] - first, box[0][1] - first), *box[1:])
        crc = (block.crc or 0) if is_checked else 0
        entry = Entry(part.dtype, shape, 0, offset, part.dtype.nbytes(shape), crc)
        by_file = self._pieces.setdefault(
            (part.big_endian, is_checked), collections.defaultdict(list)
        )
        by_file[block.file].append((offset, entry, key, into, box))

    def arrange(self, tuning: Tuning) -> None:
        for (big_endian, is_checked), pieces in self._pieces.items():
            scheme = checksum.zip_scheme() if is_checked else checksum.UNCHECKED
            self._transfers.append((Transfer(tuning, pieces, big_endian, scheme), is_checked))

    def size(self, only_checked: bool) -> int:
        moved = (
            each.size for each, is_checked in self._transfers if is_checked or not only_checked
        )
        return sum(moved) + sum(_size(leaf, box) for _, leaf, _, box in self._loads)

    def run(self, workers: Workers, only_checking: bool) -> None:
        for block, key in self._blocks.items():
            block.check(f"tensor {key!r}")
        for transfer, is_checked in self._transfers:
            if is_checked or not only_checking:
                transfer.run(workers, fill=not only_checking)
        workers.run(
            [
                (
                    _size(leaf, box),
                    functools.partial(self._load, key, leaf, None if only_checking else into, box),
                )
                for key, leaf, into, box in self._loads
            ]
        )
        for file in self._unchecked_files:
            file.check_unchanged()

    def _load(self, key: str, leaf: Leaf, into: Array | None, box: Box | None) -> None:
        common = _common(leaf, box)
        with blaming(self._path, repr(key)):
            values = leaf.load(common)
        if into is not None:
            place(values, common, into, common if box is None else box)


def _common(leaf: Leaf, box: Box | None) -> Box:
    whole = regions.whole(leaf.shape)
    return regions.intersect(box or whole, whole) or whole


def _size(leaf: Leaf, box: Box | None) -> int:
    return leaf.dtype.size * regions.volume(_common(leaf, box))


def _stream(key: str, view: View) -> Iterator[Array]:
    view.block.check(f"tensor {key!r}")
    step = CHUNK * view.dtype.size
    for start in range(0, view.span, step):
        data = view.block.read(view.start + start, min(step, view.span - start))
        if start + step >= view.span:
            view.block.file.check_unchanged()
        yield np.frombuffer(data, np.uint8).view(view.dtype.dtype)
