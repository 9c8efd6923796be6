"""Reading the tensors of a format that describes each with a `Leaf`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

import numpy as np

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.bundle.index import Entry
from checkpoint.formats.common import checksum
from checkpoint.formats.common.slices import place
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.common.transfer import Piece, Transfer
from checkpoint.formats.leaves import Block, Leaf, View
from checkpoint.storage import ReadFile
from checkpoint.storage.interface import Tuning
from checkpoint.support.workers import Workers
from checkpoint.tensor import regions
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import CHUNK, Array


class LeafReads:
    """Plainly stored bytes go through transfers, straight to their targets. The rest is loaded."""

    def __init__(self, path: str) -> None:
        self._path = path
        # By byte order, and by the kind of checksum that each piece has of its own.
        self._pieces: dict[tuple[bool, checksum.Scheme], dict[ReadFile, list[Piece]]] = {}
        self._transfers: list[tuple[Transfer, bool]] = []
        self._blocks: dict[Block, str] = {}  # Those to check whole, each with a tensor in it.
        self._loads: list[tuple[str, Leaf, Array | None, Box | None]] = []
        self._unchecked_files: set[ReadFile] = set()

    def add(self, key: str, leaf: Leaf, into: Array | None, box: Box | None) -> None:
        if box is None and isinstance(leaf, View) and leaf.span and not leaf.problem:
            return self._add_part(key, leaf, into, None)  # Most reads need no regions.
        wanted = regions.whole(leaf.shape) if box is None else box
        for part, at in leaf.stored_parts(box, self._path, key):
            is_whole = box is None and part is leaf
            self._add_part(key, part, into, None if is_whole else regions.relative(wanted, at))

    def _add_part(self, key: str, part: Leaf, into: Array | None, box: Box | None) -> None:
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
        kind = part.big_endian, block.scheme if is_checked else checksum.UNCHECKED
        by_file = self._pieces.setdefault(kind, collections.defaultdict(list))
        by_file[block.file].append((offset, entry, key, into, box))

    def arrange(self, tuning: Tuning) -> None:
        for (big_endian, scheme), pieces in self._pieces.items():
            is_checked = scheme is not checksum.UNCHECKED
            self._transfers.append((Transfer(tuning, pieces, big_endian, scheme), is_checked))

    def size(self, only_checked: bool) -> int:
        moved = (
            each.size for each, is_checked in self._transfers if is_checked or not only_checked
        )
        return sum(moved) + sum(_size(leaf, box) for _, leaf, _, box in self._loads)

    def run(self, workers: Workers, only_checking: bool) -> None:
        try:
            self._run(workers, only_checking)
        except CorruptCheckpointError:
            for file in {file for by_file in self._pieces.values() for file in by_file}:
                file.check_unchanged()  # `cp` onto an open file is the likelier cause than damage.
            raise

    def _run(self, workers: Workers, only_checking: bool) -> None:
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


def stream(key: str, view: View) -> Iterator[Array]:
    view.block.check(f"tensor {key!r}")
    step = CHUNK * view.dtype.size
    for start in range(0, view.span, step):
        data = view.block.read(view.start + start, min(step, view.span - start))
        if start + step >= view.span:
            view.block.file.check_unchanged()
        yield np.frombuffer(data, np.uint8).view(view.dtype.dtype)
