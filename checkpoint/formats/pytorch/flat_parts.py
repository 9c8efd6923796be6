"""Tensors whose elements lie in flat buffers, one after another, as ZeRO keeps them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from checkpoint.formats.common.streams import blaming
from checkpoint.formats.leaves import Leaf, View
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array

_CAST_AT_ONCE = 1 << 20  # Elements.

Run = tuple[View, int, int]  # A stored tensor, and a start and stop among its elements.


class FlatBuffer:
    """Stored tensors, seen as one row of elements."""

    def __init__(self, views: Sequence[View]) -> None:
        if not all(isinstance(each, View) and not each.strides for each in views):
            raise ValueError("a partition is not a contiguous tensor")
        self._views = views
        self._starts = [0, *itertools.accumulate(math.prod(each.shape) for each in views)]
        self.size = self._starts[-1]

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        while start < stop:
            position = bisect.bisect_right(self._starts, start) - 1
            origin, end = self._starts[position], min(stop, self._starts[position + 1])
            yield self._views[position], start - origin, end - origin
            start = end


class Joined(Leaf):
    """A tensor that is made of runs, in C order. They are worked out only when it is read."""

    def __init__(self, dtype: DType, shape: Shape, runs: Callable[[], Iterable[Run]]) -> None:
        super().__init__(dtype, shape, None)
        self.tag, self._runs = Tag("torch"), runs

    def _parts(self, wanted: Box, subject: str) -> list[tuple[Leaf, Box]]:
        parts: list[tuple[Leaf, Box]] = []
        done = 0
        with blaming(subject, "its partitions"):
            for view, start, stop in self._runs():
                step = stop - start if view.dtype == self.dtype else _CAST_AT_ONCE
                for first in range(start, stop, step):
                    count = min(step, stop - first)
                    for box in boxes_between(self.shape, done, done + count):
                        if regions.intersect(box, wanted) is not None:
                            parts.append((_cast(_part(view, first, box), self.dtype, subject), box))
                        first += regions.volume(box)
                    done += count
        return parts


def boxes_between(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield in order the boxes that hold the elements from `start` to `stop`, in C order."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        if not within and (rows := (stop - start) // row_size):
            yield ((row, row + rows), *regions.whole(shape[1:]))
            start += rows * row_size
        else:
            end = min(stop - row * row_size, row_size)
            yield from (((row, row + 1), *box) for box in boxes_between(shape[1:], within, end))
            start += end - within


def widened_type(view: View) -> DType:
    return dtypes.BY_NAME["float32"] if view.dtype.is_floating else view.dtype


def widened(view: View) -> Leaf:
    """Return a stored tensor with float32 for any type of floats, and on no device."""
    dtype = widened_type(view)
    if view.problem:
        return view
    if view.strides:
        leaf = _loaded(view, dtype, "a weight")
    else:
        size = math.prod(view.shape)
        leaf = Joined(dtype, view.shape, lambda: [(view, 0, size)])
    leaf.tag = tag_of(view)
    return leaf


def tag_of(view: View) -> Tag:
    return Tag("torch").adding(bit_type=view.tag and view.tag.bit_type)


def _part(view: View, first: int, box: Box) -> View:
    start = view.start + first * view.dtype.size
    part = View(view.block, view.dtype, regions.shape_of(box), start, None, view.big_endian)
    part.adjustments = view.adjustments
    return part


def _cast(view: View, dtype: DType, subject: str) -> Leaf:
    return view if view.dtype == dtype else _loaded(view, dtype, subject)


def _loaded(view: View, dtype: DType, subject: str) -> Leaf:
    def load(box: Box) -> Array:
        view.block.check(subject)
        return view.load(box).astype(dtype.dtype, copy=False)

    leaf = Leaf(dtype, view.shape, load)
    leaf.file = view.block.file
    return leaf
