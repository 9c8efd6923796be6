"""How a bundle stores tensors whose elements vary in length."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable

import numpy as np

from checkpoint._proto.tensor_pb2 import VariantTensorDataProto
from checkpoint.errors import UnsavableError
from checkpoint.formats.common.checksum import crc32c, mask
from checkpoint.formats.common.wire import Malformed, key_bytes, read_varint, read_varints, varint
from checkpoint.tensor.dtypes import STRING, DType
from checkpoint.tensor.tensors import Array, Variant

_CHUNK = 1 << 22


def string_items(array: Array) -> list[bytes]:
    try:
        return [key_bytes(s) if isinstance(s, str) else s for s in array.reshape(-1).tolist()]
    except UnicodeEncodeError as error:
        raise UnsavableError(f"the string {error.object!r:.60} is not valid text") from None


def object_array(items: Iterable[object], count: int) -> Array:
    return np.fromiter(items, object, count)


def encode(dtype: DType, array: Array) -> tuple[bytes, int]:
    return encode_strings(array) if dtype is STRING else encode_variants(array)


def decode(dtype: DType, stored: bytes, count: int) -> Array:
    """Undo `encode`, for bytes whose checksum has been checked."""
    if dtype is not STRING:
        return object_array(decode_variants(stored, count, "<")[0], count)

    def read(start: int, size: int) -> bytes:
        return stored[start : start + size]

    return object_array(decode_strings(read, len(stored), count, np.arange(count), "<")[0], count)


def encode_strings(array: Array) -> tuple[bytes, int]:
    """Return the stored bytes and their masked checksum.

    Stored: each length as a varint, the u32 checksum of the lengths, then all contents.
    Checksums see the lengths at fixed width, not as varints.
    """
    items = string_items(array)
    lengths = list(map(len, items))
    crc = crc32c(_fixed_width(np.array(lengths, np.int64), "<"))
    check = struct.pack("<I", mask(crc))
    stored = b"".join([*map(varint, lengths), check, *items])
    checked = memoryview(stored)[len(stored) - sum(lengths) - 4 :]
    return stored, mask(crc32c(checked, crc))


def decode_strings(
    read: Callable[[int, int], bytes], size: int, count: int, wanted: Array, order: str
) -> tuple[list[bytes], int]:
    """Return the elements at the ascending positions `wanted`, and the checksum of them all."""
    lengths, position = read_varints(read(0, min(size, 9 * count)), count)
    ends = np.cumsum(lengths) + position + 4
    if (ends < 0).any() or (ends[-1] if count else 4) != size:
        raise Malformed("its string lengths do not add up to its size")
    crc = crc32c(_fixed_width(lengths, order))
    stops = ends[wanted]
    spans = zip((stops - lengths[wanted]).tolist(), stops.tolist(), strict=True)
    # `window` holds the bytes from `base` to `position`, the part that is already checksummed.
    window, base = read(position, 4), position
    if window != struct.pack(order + "I", mask(crc)):
        raise Malformed("its string lengths fail their checksum")
    crc, position = crc32c(window, crc), position + 4
    items = []
    for start, stop in [*spans, (size, size)]:
        while position < stop:
            reach = max(stop - position, _CHUNK) if start <= position else _CHUNK
            more = read(position, min(reach, size - position))
            crc = crc32c(more, crc)
            kept = window[start - base :]
            window, base, position = kept + more, position - len(kept), position + len(more)
        items.append(window[start - base : stop - base])
    return items[:-1], mask(crc)


def _fixed_width(lengths: Array, order: str) -> bytes:
    if lengths.size and lengths.max() >= 2**32:
        return b"".join(struct.pack(order + "IQ"[n >= 2**32], n) for n in lengths.tolist())
    return lengths.astype(order + "u4").tobytes()


def encode_variants(array: Array) -> tuple[bytes, int]:
    """Stored for each element: varint length, the proto, a u32 running checksum.

    The checksum runs over the same three, with the length as a u64.
    """
    pieces, crc = [], 0
    for variant in array.reshape(-1):
        proto = variant.serialized
        crc = crc32c(proto, crc32c(struct.pack("<Q", len(proto)), crc))
        check = struct.pack("<I", mask(crc))
        crc = crc32c(check, crc)
        pieces += [varint(len(proto)), proto, check]
    return b"".join(pieces), mask(crc)


def decode_variants(stored: bytes, count: int, order: str) -> tuple[list[Variant], int]:
    variants, crc, position = [], 0, 0
    for _ in range(count):
        size, position = read_varint(stored, position)
        if position + size + 4 > len(stored):
            raise Malformed("a variant runs past the end of its tensor")
        proto = stored[position : position + size]
        check = stored[position + size : position + size + 4]
        crc = crc32c(proto, crc32c(struct.pack(order + "Q", size), crc))
        if check != struct.pack(order + "I", mask(crc)):
            raise Malformed("a variant fails its checksum")
        VariantTensorDataProto.FromString(proto)  # Parse now, so that access cannot fail later.
        variants.append(Variant(proto))
        crc, position = crc32c(check, crc), position + size + 4
    if position != len(stored):
        raise Malformed("its variants do not add up to its size")
    return variants, mask(crc)
