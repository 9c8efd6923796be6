"""`Archive`: a zip file whose members are read in place, as blocks."""

from __future__ import annotations

import functools
import struct
import zipfile
from collections.abc import Callable

from checkpoint.errors import CorruptCheckpointError, UsageError, over_limit
from checkpoint.formats.common.streams import Window, stream_of
from checkpoint.formats.common.zip_directory import ZipDirectory
from checkpoint.formats.leaves import Block
from checkpoint.storage import ReadFile, Storage
from checkpoint.storage.interface import BytesFile
from checkpoint.tensor.expansion import MAX_DEFLATE_RATIO

# A member's local header has 30 bytes. The last four are the lengths of two fields that follow.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Archive:
    def __init__(self, file: ReadFile, storage: Storage) -> None:
        self.file = file
        directory = ZipDirectory(stream_of(file, storage), file.path, "its list of members")
        self._why_unread = directory.why_unread
        self.zip = directory.zip
        for member in self.zip.infolist():
            # torch numbers its many members of data. Its pickle names each, so a loss shows there.
            if not member.filename.rpartition("/")[2].isdecimal():
                directory.check_name(member)
        self.members = {member.filename: member for member in self.zip.infolist()}
        self.has_checksums = True
        self._blocks: dict[str, Block] = {}
        # The last member inflated is cached, because several tensors may be views of it.
        self._inflate = functools.lru_cache(maxsize=1)(functools.partial(_inflate, self.zip))

    def block(self, name: str) -> Block:
        if name not in self._blocks:
            self._blocks[name] = self._new_block(name)
        return self._blocks[name]

    def _new_block(self, name: str) -> Block:
        if name not in self.members:
            raise CorruptCheckpointError(f"{self.file.path} is damaged: it lacks {name!r:.200}")
        member = self.members[name]
        if reason := self._why_unread(member):
            raise UsageError(
                f"{self.file.path}: {name!r:.200} is {reason}, which this library does not read. "
                "Unpack the archive, and pack it again with deflate if it is one checkpoint"
            )
        if member.compress_type == zipfile.ZIP_STORED:
            crc = member.CRC if self.has_checksums else None
            return _Stored(self.file, member.header_offset, member.file_size, crc)
        if member.file_size > MAX_DEFLATE_RATIO * min(member.compress_size, self.file.size):
            raise ValueError(f"{name!r} claims to be larger than the file can hold")
        return _Deflated(self.file, member.file_size, functools.partial(self._inflate, name))

    def check_size(self, what: str, size: int, limit: int) -> None:
        """`limit` bounds what compression adds. Data no larger than the file needs no bound."""
        if size > max(limit, self.file.size):
            raise over_limit(what, size, max(limit, self.file.size), "bytes once inflated")

    def read(self, name: str, limit: int) -> bytes:
        block = self.block(name)
        self.check_size(f"{name!r:.200}", block.size, limit)
        block.check(name)
        return block.read(0, block.size)

    def open(self, name: str) -> ReadFile:
        """Return a member as a file. Unless it was compressed, its checksum is not checked."""
        block = self.block(name)
        if block.is_stored_plainly:
            return Window(self.file, block.offset, block.size)
        return BytesFile(self.file.path, block.read(0, block.size))


def _inflate(archive: zipfile.ZipFile, name: str) -> bytes:
    """`ZipFile.read` would inflate up to 2 GiB before it looks at the size that is stated."""
    with archive.open(name) as stream:
        return stream.read(archive.getinfo(name).file_size)


class _Stored(Block):
    """An uncompressed member. It is given its header's offset, and reads the header on demand."""

    @functools.cached_property
    def offset(self) -> int:
        if self._offset + _LOCAL_HEADER.size <= self.file.size:
            magic, *lengths = _LOCAL_HEADER.unpack(self.file.read(self._offset, _LOCAL_HEADER.size))
            start: int = self._offset + _LOCAL_HEADER.size + sum(lengths)
            if magic == b"PK\x03\x04" and start + self.size <= self.file.size:
                return start
        raise CorruptCheckpointError(
            f"{self.file.path} is damaged: the member at byte {self._offset:,} has no valid header"
        )


class _Deflated(Block):
    """A compressed member. `zipfile` checks the CRC each time it inflates one."""

    is_stored_plainly = False

    def __init__(self, file: ReadFile, size: int, inflate: Callable[[], bytes]) -> None:
        super().__init__(file, 0, 0)
        self.size, self._inflate = size, inflate

    def read(self, start: int, size: int) -> bytes:
        return self._inflate()[start : start + size]
