"""Putting a region of a tensor together from the slices in which it is stored."""

from __future__ import annotations

from collections.abc import Sequence

from checkpoint.errors import CorruptCheckpointError
from checkpoint.tensor import regions
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array


def overlapping(boxes: Sequence[Box], wanted: Box, shape: Shape, subject: str) -> list[int]:
    """Return the positions of the stored slices that make up `wanted`."""
    full = regions.whole(shape)
    if not regions.volume(wanted):
        return []
    overlaps = [regions.intersect(box, wanted) for box in boxes]
    used = [box for box in overlaps if box is not None]
    if regions.tiles(used, wanted) and sum(map(regions.volume, boxes)) <= regions.volume(full):
        return [i for i, box in enumerate(overlaps) if box is not None]
    held, needed = sum(map(regions.volume, used)), regions.volume(wanted)
    if held >= needed:
        raise CorruptCheckpointError(f"{subject} is damaged: its stored slices overlap")
    raise CorruptCheckpointError(
        f"{subject} has a hole: its stored slices hold {held:,} of the {needed:,} elements "
        f"in {regions.describe_box(wanted)}"
    )


def place(values: Array, box: Box, into: Array, origin: Box) -> None:
    """Copy `values`, the `box` of a tensor, to where they overlap `into`, its `origin`."""
    common = regions.intersect(box, origin)
    if common is not None:
        target = into.view(into.dtype[0]) if into.dtype.names else into
        target[regions.index_of(common, origin)] = values[regions.index_of(common, box)]
