"""Telling whether the elements of a tensor share memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

_HAVE_BUFFERS = {np.dtype(code).type for code in "?bhilqBHILQefdFD"}  # Unlike bfloat16 and such.
SHARES_MEMORY = (
    "several of its elements share memory, as after expand, so it cannot take a value; "
    "replace it with a copy"
)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    """Tell whether two elements may share memory.

    None do if each stride steps over all that the smaller strides span, as in any slice or
    transpose of a contiguous array.
    """
    span = item_size
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)) if all(shape) else ():
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def byte_bounds(array: np.ndarray[Any, Any]) -> tuple[int, int]:
    """Return the addresses of an array's first byte and of the one after its last."""
    if array.flags.carray and array.size and array.dtype.type in _HAVE_BUFFERS:  # It is quicker.
        start = ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    else:
        start = array.__array_interface__["data"][0]
    if array.flags.forc:
        return start, start + array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    backwards, forwards = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return start + backwards, start + forwards + array.itemsize
