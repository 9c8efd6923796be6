"""`Leaf`: where and how a format other than TensorFlow's stores one tensor."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checkpoint.errors import CorruptCheckpointError, OverLimit, UsageError, over_limit
from checkpoint.formats.common import checksum
from checkpoint.formats.common.slices import overlapping
from checkpoint.storage import ReadFile
from checkpoint.tensor import regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.expansion import affordable
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array, describe, dtype_of

_STEP = 1 << 22


def checked_shape(sizes: Sequence[Any]) -> Shape:
    if len(sizes) > regions.MAX_RANK:
        raise over_limit("a shape", len(sizes), regions.MAX_RANK, "axes")
    shape = tuple(map(operator.index, sizes))
    if shape and not 0 <= min(shape) <= max(shape) <= regions.MAX_ELEMENTS:
        raise ValueError("a shape has a negative or impossibly large size")
    if math.prod(filter(None, shape)) > regions.MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} is impossibly large")
    return shape


class Leaf:
    """A tensor that a function gives, by region. Subclasses say where their bytes are instead."""

    tag: Tag | None = None  # The type that it had, if the file says.
    problem: str | OverLimit = ""  # Why it cannot be read, if it cannot.
    is_damaged = False  # Otherwise the problem is no fault of the file.
    file: ReadFile | None = None  # The one that the function reads, if we hold it open.

    def __init__(self, dtype: DType, shape: Shape, load: Callable[[Box], Array] | None) -> None:
        self.dtype, self.shape, self._load = dtype, shape, load

    def stored_parts(self, box: Box | None, path: str, key: str) -> list[tuple[Leaf, Box]]:
        """Return the stored tensors that make up a region, each with its place in this one."""
        if isinstance(self.problem, OverLimit):
            raise self.problem.in_file(f"{path}: {key!r}", "Exclude it to read the rest")
        if self.problem:
            raise (CorruptCheckpointError if self.is_damaged else UsageError)(
                f"{path}: cannot read {key!r}: {self.problem:.200}. Exclude it to read the rest"
            )
        wanted = regions.whole(self.shape) if box is None else box
        return self._parts(wanted, f"{path}: tensor {key!r}") if regions.volume(wanted) else []

    def _parts(self, wanted: Box, subject: str) -> list[tuple[Leaf, Box]]:
        return [(self, regions.whole(self.shape))]

    def load(self, box: Box) -> Array:
        assert self._load is not None
        return self._load(box)


def in_memory(array: Array, tag: Tag | None = None) -> Leaf:
    dtype = dtype_of(array)
    assert dtype is not None
    leaf = Leaf(dtype, array.shape, lambda box: array[regions.index_of(box)])
    leaf.tag = tag
    return leaf


def unreadable_leaf(kind: str, problem: str | OverLimit) -> Leaf:
    """Return what to list for a member that cannot be read, so that it blocks only itself."""
    leaf = Leaf(DType(-1, f"unreadable({kind:.40})", 0, "object"), (), None)
    leaf.problem = problem
    return leaf


def damaged_leaf(kind: str, problem: str) -> Leaf:
    """Like `unreadable_leaf`, for a member that no healthy file has."""
    leaf = unreadable_leaf(kind, problem)
    leaf.is_damaged = True
    return leaf


class Block:
    """Consecutive bytes of a file. They may have a checksum, which by default is that of a zip."""

    is_stored_plainly = True

    def __init__(
        self,
        file: ReadFile,
        offset: int,
        size: int,
        crc: int | None = None,
        scheme: checksum.Scheme | None = None,
    ) -> None:
        if not 0 <= offset <= offset + size <= file.size:
            raise CorruptCheckpointError(
                f"{file.path} has {file.size:,} bytes, but its data reaches byte {offset + size:,}"
                ": it is damaged or was cut short, as by an unfinished download or copy"
            )
        self.file, self._offset, self.size, self.crc = file, offset, size, crc
        self._scheme, self._is_checked = scheme, False

    @property
    def scheme(self) -> checksum.Scheme:
        return self._scheme or checksum.zip_scheme()

    @property
    def offset(self) -> int:
        return self._offset

    def read(self, start: int, size: int) -> bytes:
        return self.file.read(self.offset + start, size)

    def check(self, subject: str) -> None:
        """Check the whole block, once. Tensors that are only parts of it depend on that."""
        if self.crc is None or self._is_checked:
            return
        crc, update = 0, self.scheme.update
        for start in range(0, self.size, _STEP):
            crc = update(self.read(start, min(_STEP, self.size - start)), crc)
        if crc != self.crc:
            raise CorruptCheckpointError(
                f"{self.file.path}: {subject} is damaged: it fails its checksum"
            )
        self._is_checked = True


class View(Leaf):
    """A tensor in a block. `start` is in bytes, and `strides`, unless in C order, in elements."""

    def __init__(
        self,
        block: Block,
        dtype: DType,
        shape: Shape,
        start: int = 0,
        strides: Sequence[int] | None = None,
        big_endian: bool = False,
    ) -> None:
        super().__init__(dtype, shape, None)
        self.block, self.start, self.big_endian = block, start, big_endian
        self.strides = None if strides is None or _is_c_order(shape, strides) else strides
        self.adjustments: Sequence[Callable[[Array], Array]] = ()  # Applied after reading.
        self.span = dtype.nbytes(shape)  # The bytes from its first element to the end of its last.
        if self.strides:
            last = sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))
            self.span = (last + 1) * dtype.size
        if self.span and not 0 <= start <= block.size - self.span:
            raise ValueError(f"a tensor of shape {shape} reaches beyond its {block.size:,} bytes")
        if self.strides and dtype.nbytes(shape) > (limit := affordable(self.span)):
            what = f"the shape {shape}, which repeats {self.span:,} bytes,"
            self.problem = over_limit(what, dtype.nbytes(shape), limit, "bytes")

    @property
    def is_stored_plainly(self) -> bool:
        return self.block.is_stored_plainly and not (self.strides or self.adjustments)

    def strides_in_bytes(self) -> list[int] | None:
        # The stride of an axis of one element is never used, and may be any number.
        steps = zip(self.shape, self.strides or (), strict=False)
        return [step * self.dtype.size * (size > 1) for size, step in steps] or None

    def load(self, box: Box) -> Array:
        raw = np.frombuffer(self.block.read(self.start, self.span), np.uint8)
        if self.big_endian != (sys.byteorder == "big"):
            unit = self.dtype.size // (2 if self.dtype.is_complex else 1)
            raw = raw.view(f"u{unit}").byteswap()
        array: Array = np.ndarray(self.shape, self.dtype.dtype, raw, 0, self.strides_in_bytes())
        array = array[regions.index_of(box)]
        for adjust in self.adjustments:
            array = np.asarray(adjust(array))
        return array


def _is_c_order(shape: Shape, strides: Sequence[int]) -> bool:
    expected = 1
    for size, step in reversed(list(zip(shape, strides, strict=True))) if all(shape) else ():
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


class Chunked(Leaf):
    """A tensor that is stored in parts. Only those that a read overlaps are ever looked at."""

    def __init__(
        self, dtype: DType, shape: Shape, chunks: Sequence[tuple[Box, Callable[[], Leaf]]]
    ) -> None:
        super().__init__(dtype, shape, None)
        self._chunks = chunks

    def _parts(self, wanted: Box, subject: str) -> list[tuple[Leaf, Box]]:
        found = []
        for position in overlapping([box for box, _ in self._chunks], wanted, self.shape, subject):
            box, locate = self._chunks[position]
            part = locate()
            if isinstance(part.problem, OverLimit):
                raise part.problem.in_file(subject)
            if part.problem and not part.is_damaged:
                raise UsageError(f"{subject} cannot be read: {part.problem:.200}")
            if part.problem or (part.dtype, part.shape) != (self.dtype, regions.shape_of(box)):
                raise CorruptCheckpointError(
                    f"{subject} is damaged: its part {regions.describe_box(box)} is stored as "
                    f"{describe(part.dtype, part.shape)}"
                )
            found.append((part, box))
        return found
