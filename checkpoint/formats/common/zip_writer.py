"""The zip container: uncompressed members at aligned offsets, with their real checksums.

`zipfile` takes one thread and copies each byte, and cannot align a member for mapping.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from checkpoint.errors import over_limit
from checkpoint.formats.common import checksum
from checkpoint.formats.common.file_writer import SMALL, FileWriter, Span
from checkpoint.storage import WriteFile
from checkpoint.support.workers import Workers
from checkpoint.tensor.tensors import Array, Lazy, size_of

_ALIGNMENT = 64
_LARGE = 0xFFFFFFFF  # A size or offset of this or more goes into a zip64 field.
_MANY = _MAX_NAME = 0xFFFF
# The name is UTF-8, and the checksum follows the data, so that a file can be written in order.
_FLAGS = 0x800 | 0x8
_FIRST_OF_1980 = 0x21  # Equal content gives equal files.
_VERSION, _ZIP64_VERSION, _ZIP64_FIELD = 20, 45, 1
_PADDING_FIELD = 0x4246  # Readers pass over a field that they do not know.
_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_FIELD = struct.Struct("<2H")


class Member(NamedTuple):
    name: str
    head: bytes = b""
    tensor: Array | Lazy | None = None  # Its elements follow the head.

    @property
    def size(self) -> int:
        return len(self.head) + (0 if self.tensor is None else size_of(self.tensor))


def write_zip(
    file: WriteFile,
    members: Sequence[Member],
    workers: Workers,
    last: Callable[[dict[str, int]], Member] | None = None,
) -> None:
    """`last` is given the checksum of each member, by name, and returns one more."""
    if (longest := max((len(member.name.encode()) for member in members), default=0)) > _MAX_NAME:
        raise over_limit("a name", longest, _MAX_NAME, "bytes").unsavable("the zip")
    size = sum(member.size for member in members)
    workers.expect(size)
    if file.in_order:
        file.reserve(0, size)
    writer = _ZipWriter(file, workers, checksum.zip_scheme())
    for member in members:
        writer.add_member(member)
    writer.flush()
    if last:
        writer.add_member(last({m.name: writer.checksum(spans) for m, _, spans in writer.members}))
        writer.flush()
    start = writer.offset
    for member, offset, spans in writer.members:
        name, crc = member.name.encode(), writer.checksum(spans)
        writer.add_bytes(_directory_entry(name, offset, member.size, crc))
    writer.add_bytes(_end_records(len(writer.members), start, writer.offset))
    writer.flush()


class _ZipWriter(FileWriter):
    def __init__(self, file: WriteFile, workers: Workers, scheme: checksum.Scheme) -> None:
        super().__init__(file, workers, scheme)
        self.members: list[tuple[Member, int, list[Span]]] = []  # Each with its offset.

    def add_member(self, member: Member) -> None:
        (name, head, tensor), size = member, member.size
        spans = [[len(head), self._scheme.update(head, 0)]] if head else []
        self.members.append((member, self.offset, spans))
        self.add_bytes(_local_header(name.encode(), self.offset, size) + head)
        spans += () if tensor is None else self.add_tensor(tensor, name)

        def descriptor() -> bytes:
            layout = "<4sL2Q" if size >= _LARGE else "<4s3L"
            return struct.pack(layout, b"PK\x07\x08", self.checksum(spans), size, size)

        if size - len(head) <= SMALL:  # Its checksum is known already.
            self.add_bytes(descriptor())
        else:
            self.add_later(24 if size >= _LARGE else 16, descriptor)


def _local_header(name: bytes, offset: int, size: int) -> bytes:
    # This field tells a reader that the sizes after the data have 64 bits.
    extra = _FIELD.pack(_ZIP64_FIELD, 16) + bytes(16) if size >= _LARGE else b""
    version, stated = (_ZIP64_VERSION, _LARGE) if extra else (_VERSION, 0)
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + _FIELD.size) % _ALIGNMENT
    extra += _FIELD.pack(_PADDING_FIELD, padding) + bytes(padding)
    fields = version, _FLAGS, 0, 0, _FIRST_OF_1980, 0, stated, stated, len(name), len(extra)
    return _LOCAL.pack(b"PK\x03\x04", *fields) + name + extra


def _directory_entry(name: bytes, offset: int, size: int, crc: int) -> bytes:
    wide = [number for number in (size, size, offset) if number >= _LARGE]
    extra = struct.pack(f"<2H{len(wide)}Q", _ZIP64_FIELD, 8 * len(wide), *wide) if wide else b""
    version, size = _ZIP64_VERSION if wide else _VERSION, min(size, _LARGE)
    fields = version, version, _FLAGS, 0, 0, _FIRST_OF_1980, crc, size, size, len(name), len(extra)
    return _CENTRAL.pack(b"PK\x01\x02", *fields, 0, 0, 0, 0, min(offset, _LARGE)) + name + extra


def _end_records(count: int, start: int, stop: int) -> bytes:
    """The directory lies between `start` and `stop`."""
    size, records = stop - start, b""
    if count >= _MANY or stop >= _LARGE:
        fields = 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, start
        records = struct.pack("<4sQ2H2L4Q", b"PK\x06\x06", *fields)
        records += struct.pack("<4sLQL", b"PK\x06\x07", 0, stop, 1)
    count, size, start = min(count, _MANY), min(size, _LARGE), min(start, _LARGE)
    return records + struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, count, count, size, start, 0)
