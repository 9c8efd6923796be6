"""Rectangular parts of tensors."""

from __future__ import annotations

import itertools
import math
import operator
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checkpoint.errors import UsageError

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # (start, stop) on each axis
# (start, length) on each axis, as stored. WHOLE_AXIS and (0, size) are stored under different keys.
Extents = tuple[tuple[int, int], ...]
WHOLE_AXIS = (0, -1)
MAX_RANK = 64  # numpy's limit.
MAX_ELEMENTS = 2**58  # With more, numpy could not count the bytes of the widest dtype.


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def box_of(extents: Extents, shape: Shape) -> Box:
    pairs = zip(extents, shape, strict=True)
    return tuple((start, size if n == -1 else start + n) for (start, n), size in pairs)


def extents_of(box: Box) -> Extents:
    return tuple((start, stop - start) for start, stop in box)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def within(box: Box, shape: Shape) -> bool:
    pairs = zip(box, shape, strict=False)
    return len(box) == len(shape) and all(0 <= a <= b <= size for (a, b), size in pairs)


def intersect(first: Box, second: Box) -> Box | None:
    both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return both if all(start < stop for start, stop in both) else None


def relative(box: Box, origin: Box) -> Box:
    return tuple((a - o, b - o) for (a, b), (o, _) in zip(box, origin, strict=True))


def index_of(box: Box, origin: Box | None = None) -> tuple[Any, ...]:
    """Return the index of `box` in an array that holds the box `origin` (by default, all)."""
    return (*itertools.starmap(slice, relative(box, origin) if origin else box), ...)


def slabs(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut `shape` into boxes of at most `limit` elements that are consecutive in C order."""
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= limit:
        axis -= 1
        inner *= shape[axis]
    if axis == 0:
        yield whole(shape)
        return
    size, step, tail = shape[axis - 1], limit // inner, whole(shape[axis:])
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        head = [(i, i + 1) for i in outer]
        for start in range(0, size, step):
            yield (*head, (start, min(start + step, size)), *tail)


def tiles(boxes: Sequence[Box], target: Box) -> bool:
    """Tell whether `boxes` cover `target` exactly once, in time linear in their number.

    Each coordinate gets a random 64-bit number, and each box the product over its axes of
    (number of stop - number of start). That measure adds up like volume, but whereas a hole and
    an overlap of equal size cancel in volume, here they do so with a chance of rank / 2^64.
    """
    numbers: dict[tuple[int, int], int] = {}

    def number(axis: int, coordinate: int) -> int:
        if (axis, coordinate) not in numbers:
            numbers[axis, coordinate] = int.from_bytes(os.urandom(8))
        return numbers[axis, coordinate]

    def measure(box: Box) -> int:
        return math.prod(number(i, b) - number(i, a) for i, (a, b) in enumerate(box))

    return sum(map(measure, boxes)) == measure(target)


def find_overlap(boxes: Sequence[Box], shape: Shape) -> tuple[Box, Box] | None:
    """Return two boxes that share an element, if there are any."""
    if len(boxes) < 2 or tiles(boxes, whole(shape)):
        return None
    bounds = np.array(boxes, np.int64).reshape(len(boxes), len(shape), 2)
    for i in range(1, len(boxes)):
        starts = np.maximum(bounds[:i, :, 0], bounds[i, :, 0])
        stops = np.minimum(bounds[:i, :, 1], bounds[i, :, 1])
        hits = np.flatnonzero((starts < stops).all(axis=1))
        if hits.size:
            return boxes[hits[0]], boxes[i]
    return None


def describe_box(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


def parse_shape_and_slice(spec: str) -> tuple[Shape, Extents]:
    """Parse TensorFlow's form: the full shape, then "-" or "start,length" per axis."""
    *sizes, last = re.sub(r"\s*([,:])\s*", r"\1", spec).split() or [""]
    fields = last.removesuffix(":").split(":")
    if not (
        len(sizes) == len(fields)
        and all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes)
        and all(re.fullmatch(r"-|[0-9]{1,18},[0-9]{1,18}", field) for field in fields)
    ):
        raise UsageError(
            f'slice {spec!r}: expected the full shape, then "-" or "start,length" for each axis, '
            'such as "4 6 0,2:-"'
        )
    shape = tuple(map(int, sizes))
    extents = tuple(
        WHOLE_AXIS if field == "-" else (int(field.split(",")[0]), int(field.split(",")[1]))
        for field in fields
    )
    if any(length == 0 for _, length in extents) or not within(box_of(extents, shape), shape):
        raise UsageError(f"slice {spec!r} is empty or does not lie within shape {shape}")
    return shape, extents


def shape_and_slice(shape: Shape, extents: Extents) -> str:
    axes = ("-" if extent == WHOLE_AXIS else f"{extent[0]},{extent[1]}" for extent in extents)
    return " ".join([*map(str, shape), ":".join(axes)])


def _per_axis(index: Any, shape: Shape) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    dots = next((i for i, item in enumerate(items) if item is ...), len(items))
    del items[dots : dots + 1]
    if len(items) > len(shape):
        raise UsageError(f"{len(items)} indices for a tensor of shape {shape}")
    items[dots:dots] = [slice(None)] * (len(shape) - len(items))
    return items


def check_bounds(index: Any, shape: Shape) -> None:
    """Refuse slices that reach past the end, which numpy would quietly shorten."""
    for item, size in zip(_per_axis(index, shape), shape, strict=True):
        ends = (item.start, item.stop) if isinstance(item, slice) else ()
        if any(isinstance(end, int | np.integer) and abs(int(end)) > size for end in ends):
            raise UsageError(f"{item!r} does not lie within an axis of size {size} of {shape}")


def split_index(index: Any, shape: Shape) -> tuple[Box, tuple[Any, ...]]:
    """Split a numpy-style index into the box that it touches, and an index into that box."""
    box: list[tuple[int, int]] = []
    rest: list[Any] = []
    for item, size in zip(_per_axis(index, shape), shape, strict=True):
        try:
            picked = range(size)[item if isinstance(item, slice) else operator.index(item)]
        except (IndexError, TypeError, ValueError):
            raise UsageError(
                f"index {item!r} is not a slice or a position on an axis of size {size}"
            ) from None
        if isinstance(picked, int):
            box.append((picked, picked + 1))
            rest.append(0)
        else:
            ends = sorted((picked[0], picked[-1])) if picked else (0, -1)
            box.append((ends[0], ends[1] + 1))
            rest.append(slice(None, None, picked.step))
    return tuple(box), (*rest, ...)
