"""The sorted table that holds a V2 index or a whole V1 checkpoint.

    file    = data blocks, an empty metaindex block, index block, footer
    block   = records, u32 offset of each restart record, u32 count of those; then a trailer
    record  = varint shared, varint unshared, varint value size, key after `shared` bytes, value
    trailer = compression byte, u32 masked CRC of the block and that byte
    footer  = metaindex handle, index handle, zeros up to 40 bytes, magic
    handle  = varint offset, varint size

The index block maps a key that separates two data blocks to the handle of the first.
"""

from __future__ import annotations

import bisect
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from checkpoint.errors import over_limit
from checkpoint.formats.common.checksum import crc32c, mask
from checkpoint.formats.common.wire import (
    MAX_SNAPPY_RATIO,
    Malformed,
    read_varint,
    unsnappy,
    varint,
)
from checkpoint.storage import ReadFile

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_SIZE = 48
_TRAILER_SIZE = 5
_BLOCK_SIZE = 262144
_RESTART_INTERVAL = 16
# Shared prefixes let a small block expand into huge keys. TensorFlow's expand 16 times at most.
_MAX_KEY_GROWTH = 256

Record = tuple[bytes, bytes]


class Block(NamedTuple):
    """Where a data block lies, without its trailer."""

    offset: int
    size: int
    record_sizes: list[int]


def encode_table(records: Iterable[Record], blocks: list[Block] | None = None) -> Iterator[bytes]:
    """Yield the bytes of a table, a block at a time, and add to `blocks`. Keys must ascend."""
    offset = 0
    index: list[Record] = []
    for block, pieces, last_key, next_key in _blocks(records, _RESTART_INTERVAL, _BLOCK_SIZE):
        if blocks is not None:
            blocks.append(Block(offset, len(block), list(map(len, pieces))))
        index.append((_separator(last_key, next_key), varint(offset) + varint(len(block))))
        yield block
        yield trailer_of(block)
        offset += len(block) + _TRAILER_SIZE
    footer = b""
    for content in ([], index):
        [(block, _, _, _)] = _blocks(content, 1, 2**62)
        footer += varint(offset) + varint(len(block))
        yield block + trailer_of(block)
        offset += len(block) + _TRAILER_SIZE
    yield footer.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC


def _blocks(
    records: Iterable[Record], interval: int, limit: int
) -> Iterator[tuple[bytes, list[bytes], bytes, bytes | None]]:
    """Yield each block with its records, its last key and the first key of the next one."""
    pieces: list[bytes] = []
    restarts = [0]
    size = count = last_number = 0
    last_key = b""
    from_bytes = int.from_bytes
    for key, value in records:
        key_size, value_size = len(key), len(value)
        # TensorFlow also gives a very large record a block of its own.
        if pieces and (size + 4 * len(restarts) + 4 >= limit or key_size + value_size >= 2 * limit):
            yield _close_block(pieces, restarts), pieces, last_key, key
            pieces, restarts, size, count = [], [0], 0, 0
        number = from_bytes(key, "little")
        if count % interval:
            # The lowest bit in which two keys differ ends the prefix they share.
            differing = number ^ last_number
            shared = ((differing & -differing).bit_length() - 1) >> 3
            if not 0 <= shared <= len(last_key):
                shared = len(last_key)
        else:
            shared = 0
            if count:
                restarts.append(size)
        if key_size < 128 and value_size < 128:
            record = b"%c%c%c%b%b" % (shared, key_size - shared, value_size, key[shared:], value)
        else:
            sizes = varint(shared) + varint(key_size - shared) + varint(value_size)
            record = b"".join((sizes, key[shared:], value))
        pieces.append(record)
        size += len(record)
        count += 1
        last_key, last_number = key, number
    yield _close_block(pieces, restarts), pieces, last_key, None


def _close_block(pieces: list[bytes], restarts: list[int]) -> bytes:
    return b"".join([*pieces, struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))])


def trailer_of(block: bytes | memoryview) -> bytes:
    return struct.pack("<BI", 0, mask(crc32c(b"\0", crc32c(block))))


def _separator(last: bytes, following: bytes | None) -> bytes:
    """Return a short key that is at least `last` and less than `following`."""
    for i, byte in enumerate(last):
        if following is None:
            if byte != 255:
                return last[:i] + bytes([byte + 1])
        elif byte != following[i]:
            return last[:i] + bytes([byte + 1]) if byte + 1 < following[i] else last
    return last


def is_table(file: ReadFile) -> bool:
    return file.size >= FOOTER_SIZE and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC


class Table:
    """Reads a table block by block, checking each block's checksum."""

    def __init__(self, file: ReadFile) -> None:
        self.file = file
        if not is_table(file):
            raise Malformed("it does not end with a table footer")
        footer = file.read(file.size - FOOTER_SIZE, FOOTER_SIZE)
        _, position = read_varint(footer, read_varint(footer, 0)[1])
        self._separators, handles = self._read_block(*self._handle(footer, position))
        self._handles = [self._handle(handle, 0) for handle in handles]
        end = 0
        for offset, size in self._handles:
            if offset < end:
                raise Malformed("two blocks overlap")
            end = offset + size + _TRAILER_SIZE
        self._recent: tuple[int, dict[bytes, bytes]] = (-1, {})

    def read_all(self) -> tuple[list[bytes], list[bytes]]:
        """Return all keys and their values."""
        keys: list[bytes] = []
        values: list[bytes] = []
        for handle in self._handles:
            block_keys, block_values = self._read_block(*handle)
            keys += block_keys
            values += block_values
        if not all(map(bytes.__lt__, keys, keys[1:])):
            raise Malformed("its keys are repeated or out of order")
        return keys, values

    def header(self) -> bytes | None:
        """Return the value of the empty key, without decoding the records after it."""
        keys, values = (
            self._read_block(*self._handles[0], only_first=True) if self._handles else ([], [])
        )
        return values[0] if keys == [b""] else None

    def get(self, key: bytes) -> bytes | None:
        number = bisect.bisect_left(self._separators, key)
        if number == len(self._handles):
            return None
        recent, records = self._recent
        if recent != number:
            records = dict(zip(*self._read_block(*self._handles[number]), strict=True))
            if self._handles[number][1] <= 4 * _BLOCK_SIZE:
                self._recent = number, records
        return records.get(key)

    def capacity(self) -> int:
        """Return the most bytes that the records could hold if every block were compressed."""
        return self.file.size * MAX_SNAPPY_RATIO

    def _handle(self, data: bytes, position: int) -> tuple[int, int]:
        offset, position = read_varint(data, position)
        size, _ = read_varint(data, position)
        if offset + size + _TRAILER_SIZE > self.file.size - FOOTER_SIZE:
            raise Malformed(f"a block of {size} bytes at {offset} lies outside the file")
        return offset, size

    def _read_block(
        self, offset: int, size: int, only_first: bool = False
    ) -> tuple[list[bytes], list[bytes]]:
        stored = self.file.read(offset, size + _TRAILER_SIZE)
        compression, expected = struct.unpack_from("<BI", stored, size)
        if mask(crc32c(memoryview(stored)[: size + 1])) != expected:
            raise Malformed(f"the block at byte {offset} fails its checksum")
        if compression > 1:
            raise Malformed(f"the block at byte {offset} has unknown compression {compression}")
        if compression:
            stored = unsnappy(stored[:size])
            size = len(stored)
        return _decode_block(stored, size, only_first)


def _decode_block(
    block: bytes, size: int, only_first: bool = False
) -> tuple[list[bytes], list[bytes]]:
    end = size - 4 - 4 * int.from_bytes(block[max(size - 4, 0) : size], "little")
    if end < 0:
        raise Malformed("a block is smaller than its list of restarts")
    keys, values = [], []
    key = b""
    position = 0
    allowance = _MAX_KEY_GROWTH * size
    stop = min(end, 1) if only_first else end
    while position < stop:
        shared, unshared, value_size = block[position : position + 3]
        if (shared | unshared | value_size) < 128:
            position += 3
        else:
            shared, position = read_varint(block, position)
            unshared, position = read_varint(block, position)
            value_size, position = read_varint(block, position)
            allowance -= shared
            if allowance < 0:
                raise over_limit("a block", None, _MAX_KEY_GROWTH * size, "bytes of keys")
        if shared > len(key):
            raise Malformed("a key shares more bytes than the key before it has")
        start = position + unshared
        key = key[:shared] + block[position:start]
        position = start + value_size
        keys.append(key)
        values.append(block[start:position])
    if position > end:
        raise Malformed("a record runs past the end of its block")
    return keys, values
