"""Memory that a file does not account for: the gaps between views, and the padding of strings.

`load` takes it only up to a limit, and `save` refuses by the same functions.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from checkpoint.errors import OverLimit, over_limit
from checkpoint.tensor.expansion import affordable
from checkpoint.tensor.tensors import Array
from checkpoint.values.traits import Place

View = tuple[Any, Place]
_POINTER = 8


def padding_excess(strings: Array, dtype: np.dtype[Any]) -> OverLimit | None:
    """Return the limit that it would pass to give `strings` the fixed width of `dtype`."""
    size = dtype.itemsize * strings.size
    if size <= affordable(_POINTER * strings.size):
        return None
    lengths = list(map(len, strings.flat))
    stored = _POINTER * strings.size + sum(lengths)
    if strings.dtype.kind == "U":  # Text is loaded in the width of its longest item anyway.
        stored = max(stored, 4 * max(lengths) * strings.size)
    limit = affordable(stored)
    return over_limit(f"its padding to {dtype}", size, limit, "bytes") if size > limit else None


def memory_for(views: Sequence[View]) -> tuple[list[View], int] | None:
    """Return the places of views that touch in new memory, and its size. None: they stay apart."""
    offset = views[0][1].offset
    start = offset // 16 * 16 if len(views) > 1 else offset  # Any dtype is aligned.
    moved = [(tensor, place._replace(offset=place.offset - start)) for tensor, place in views]
    size, stored = max(_end(*view) for view in moved), sum(tensor.nbytes for tensor, _ in moved)
    limit = affordable(stored) if len(views) > 1 else stored
    if size <= limit:
        return moved, size
    if len(views) > 1 and _have_common_elements(moved):
        raise over_limit("the memory that its overlapping views span", size, limit, "bytes")
    return None


def _fits(tensor: Any, place: Place) -> bool:
    """A recipe may have given the tensor another shape or dtype."""
    numbers = list(map(operator.index, [place.offset, *place.strides]))
    is_aligned = all(0 <= n < 1 << 60 and not n % tensor.itemsize for n in numbers)
    return is_aligned and len(place.strides) == len(tensor.shape) and all(tensor.shape)


def _end(tensor: Any, place: Place) -> int:
    steps = zip(tensor.shape, place.strides, strict=True)
    return int(place.offset + sum((size - 1) * stride for size, stride in steps) + tensor.itemsize)


def touching(views: Sequence[View], must_overlap: bool) -> list[list[View]]:
    """Split the views of a block where a gap lies between them, which need not be allocated."""
    groups: list[list[View]] = []
    end = -1
    for view in sorted((view for view in views if _fits(*view)), key=lambda each: each[1].offset):
        if view[1].offset + must_overlap > end:
            groups.append([])
        groups[-1].append(view)
        end = max(end, _end(*view))
    return groups


def _have_common_elements(views: Sequence[View]) -> bool:
    starts = []
    for tensor, place in views:
        axes = (np.arange(n) * s for n, s in zip(tensor.shape, place.strides, strict=True))
        starts.append(np.unique(place.offset + sum(np.ix_(*axes))))
    return len(np.unique(np.concatenate(starts))) < sum(map(len, starts))
