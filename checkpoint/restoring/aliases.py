"""Refusing saved values that differ where their live tensors share memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from checkpoint.errors import MismatchError
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.support.phrases import some_of
from checkpoint.tensor.strides import byte_bounds
from checkpoint.tensor.tensors import Array, Read


def check_aliases(reads: Sequence[Read], source: Source) -> None:
    """Views of one buffer are fine if they agree. Otherwise the last one read would win."""
    for start, stop, group in _overlapping(reads):
        # The restore is rehearsed in a buffer that is laid out like the live memory.
        buffer = np.empty(stop - start, np.uint8)
        views = [(read, _moved(memory, buffer, start)) for read, memory in group]
        for read, view in views:
            view[...] = source.read(read.key, read.box)
        for read, view in views:
            if view.tobytes() != source.read(read.key, read.box).astype(view.dtype).tobytes():
                names = some_of([each.key.removesuffix(keys.VARIABLE_SUFFIX) for each, _ in group])
                raise MismatchError(
                    f"{source.path} has different values for {names}, whose live tensors share "
                    "memory, so nothing was restored. Give each its own memory, or exclude one"
                )


def _overlapping(reads: Sequence[Read]) -> Iterator[tuple[int, int, list[tuple[Read, Array]]]]:
    """Yield each range of addresses that several targets reach into, with those targets."""
    targets = [(read, read.into) for read in reads if read.into is not None and read.into.size]
    if len(targets) < 2:
        return
    bounds = np.array([byte_bounds(memory) for _, memory in targets], np.uint64)
    order = np.argsort(bounds[:, 0], kind="stable")
    starts, stops = bounds[order, 0], np.maximum.accumulate(bounds[order, 1])
    cuts = np.array([0, *(np.flatnonzero(starts[1:] >= stops[:-1]) + 1).tolist(), len(order)])
    for group in np.flatnonzero(np.diff(cuts) > 1):
        first, after = cuts[group : group + 2]
        yield int(starts[first]), int(stops[after - 1]), [targets[i] for i in order[first:after]]


def _moved(memory: Array, buffer: Array, start: int) -> Array:
    return np.ndarray(
        memory.shape, memory.dtype, buffer, memory.ctypes.data - start, memory.strides
    )
