"""Small encodings that several formats share: varints, Snappy, shapes and extents."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from checkpoint._proto.tensor_pb2 import TensorShapeProto, TensorSliceProto
from checkpoint.errors import CorruptCheckpointError, OverLimit, over_limit
from checkpoint.storage.interface import Bytes
from checkpoint.tensor.regions import (
    MAX_ELEMENTS,
    MAX_RANK,
    WHOLE_AXIS,
    Extents,
    Shape,
    box_of,
    within,
)
from checkpoint.tensor.tensors import Array

MAX_SNAPPY_RATIO = 22  # Snappy's densest code is 3 bytes for a copy of 64.

_ONE_BYTE = [bytes([value]) for value in range(128)]


class Malformed(Exception):
    """Raised for bytes that violate a format. `blaming` adds the file's name."""


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except OverLimit as error:
        raise error.in_file(subject) from None
    except (Malformed, DecodeError) as error:
        raise CorruptCheckpointError(f"{subject} is damaged: {error}") from None


def varint(value: int) -> bytes:
    """Encode in base 128, low group first; the top bit of a byte says that more follow."""
    if value < 128:
        return _ONE_BYTE[value]
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def varint_fields(field: int, numbers: Sequence[int]) -> list[bytes]:
    """Encode each number as a field below 16 of a proto. As there, zero takes no bytes."""
    values = np.array(numbers, np.int64).view(np.uint64)
    width = 1 + len(varint(int(values.max(initial=0))))
    rows = np.zeros((len(values), width), np.uint8)
    rows[:, 0] = (values > 0) * (field << 3)
    for column in range(1, width):
        low, values = values & np.uint64(127), values >> np.uint64(7)
        rows[:, column] = low.astype(np.uint8) | (values > 0) * np.uint8(128)
    # numpy drops the zeros at the end of a string, and no varint ends in one.
    encoded: list[bytes] = rows.view(f"S{width}")[:, 0].tolist()
    return encoded


def fixed32_fields(field: int, numbers: Sequence[int]) -> list[bytes]:
    """Like `varint_fields`, for numbers that take four bytes."""
    rows = np.empty(len(numbers), [("tag", "u1"), ("value", "<u4")])
    rows["tag"], rows["value"] = field << 3 | 5, numbers
    encoded: list[bytes] = rows.view("V5").tolist()
    for place in np.flatnonzero(rows["value"] == 0):
        encoded[place] = b""
    return encoded


def read_varint(data: Bytes, position: int) -> tuple[int, int]:
    """Return the value at `position` and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, position + count + 1
    raise Malformed("a number is cut short or too long")


def read_varints(data: Bytes, count: int) -> tuple[Array, int]:
    """Return the first `count` varints, each below 2^63, and the bytes they take."""
    raw = np.frombuffer(data, np.uint8)[: 9 * count]
    if len(raw) >= count and not (raw[:count] & 128).any():
        return raw[:count].astype(np.int64), count
    ends = np.flatnonzero(raw < 128)[:count] + 1
    widths = np.diff(ends, prepend=0)
    if len(ends) < count or widths.max() > 9:
        raise Malformed("a number is cut short or too long")
    values = np.zeros(count, np.int64)
    for group in range(widths.max()):
        longer = widths > group
        values[longer] |= (raw[(ends - widths)[longer] + group] & 127).astype(np.int64) << 7 * group
    return values, int(ends[-1])


def unsnappy(data: Bytes) -> bytes:
    import cramjam

    claimed, _ = read_varint(data, 0)
    if claimed > MAX_SNAPPY_RATIO * len(data):
        raise Malformed(f"{len(data)} compressed bytes claim to hold {claimed}")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise Malformed(str(error)) from None


def shape_proto(shape: Shape) -> TensorShapeProto:
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def parse_shape(proto: Any) -> Shape:
    shape = tuple(dim.size for dim in proto.dim[: MAX_RANK + 1])
    if len(shape) > MAX_RANK:
        raise over_limit("a shape", len(proto.dim), MAX_RANK, "axes")
    if proto.unknown_rank or min(shape, default=0) < 0:
        raise Malformed(f"a shape is not fully known: {shape}")
    if math.prod(size for size in shape if size) > MAX_ELEMENTS:
        raise Malformed(f"the shape {shape} is impossibly large")
    return shape


def extents_proto(extents: Extents) -> TensorSliceProto:
    extent = TensorSliceProto.Extent
    return TensorSliceProto(
        extent=[extent() if e == WHOLE_AXIS else extent(start=e[0], length=e[1]) for e in extents]
    )


def parse_extents(proto: Any, shape: Shape) -> Extents:
    extents = tuple(
        (extent.start, extent.length if extent.HasField("length") else -1)
        for extent in proto.extent[: MAX_RANK + 1]
    )
    if len(extents) != len(shape) or not within(box_of(extents, shape), shape):
        raise Malformed(f"the slice {extents} does not lie within shape {shape}")
    return extents


def key_bytes(key: str) -> bytes:
    return key.encode("utf-8", "surrogateescape")


def key_text(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Return the index key of a slice. Keys sort in the order of their parts.

    The parts are 00, the escaped name, 00 01, the rank, and then each start and length.
    """
    escaped = b"\xff\x00".join(part.replace(b"\x00", b"\x00\xff") for part in name.split(b"\xff"))
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    numbers = [_ordered_signed(number) for extent in extents for number in extent]
    return b"".join([b"\x00", escaped, b"\x00\x01", rank, *numbers])


def _ordered_signed(value: int) -> bytes:
    # n big-endian bytes of two's complement, with the top n bits flipped.
    size = (value if value >= 0 else ~value).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << 7 * size
    return (value % (1 << 8 * size) ^ flipped).to_bytes(size)
