"""The header of an array in numpy's own format."""

from __future__ import annotations

import io
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from checkpoint.errors import over_limit

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_000  # numpy's own limit, which it applies only after reading the header.


def read_header(stream: IO[bytes], room: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype. The values come next."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    length = stream.read(2 if is_first_version else 4)
    if (size := int.from_bytes(length, "little")) > room:
        raise ValueError(f"it is damaged: its header claims {size:,} bytes")
    if size > _MAX_HEADER:
        raise over_limit("its header", size, _MAX_HEADER, "bytes")
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    return read(io.BytesIO(length + stream.read(size)))
