"""A zip's directory has no checksum, so it is checked against what the file says twice.

`zipfile` does neither check when it lists the members, and a damaged entry would just be absent.
"""

from __future__ import annotations

import struct
import zipfile
from typing import IO

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common.streams import blaming

# The last record has 22 bytes before its comment, and the number of members at byte 10. In a large
# archive a record of 56 bytes, with that number at byte 32, and one of 20 come before it.
_END, _END_SIZE = b"PK\x05\x06", 22
_LARGE_END, _LARGE_SIZE = b"PK\x06\x06", 56 + 20
_MAX_COMMENT = 1 << 16
# A member's local header has its flags at byte 6, its method at 8 and the length of its name at 26.
_LOCAL_HEADER = struct.Struct("<4s2xHH16xH2x")
_IS_ENCRYPTED, _IS_UTF8 = 1, 0x800


class ZipDirectory:
    def __init__(self, stream: IO[bytes], path: str, part: str) -> None:
        """Raise if members are missing from the list. `part` is what messages call it."""
        self._stream, self._path, self._part = stream, path, part
        with blaming(path, part):
            self.zip = zipfile.ZipFile(stream)
            self._size = stream.seek(0, 2)
            expected, found = self._stated_count(), len(self.zip.infolist())
        # Some writers let the small record's number wrap around.
        if expected not in (found, found % (1 << 16)):
            raise self._damage(f"expected {expected:,} members, found {found:,}")

    def _damage(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self._path}: {self._part} is damaged: {cause}")

    def _stated_count(self) -> int:
        for comment in len(self.zip.comment), _MAX_COMMENT:  # Other bytes may follow the archive.
            self._stream.seek(max(self._size - comment - _END_SIZE - _LARGE_SIZE, 0))
            tail = self._stream.read()
            if (end := tail.rfind(_END, 0, len(tail) - _END_SIZE + len(_END))) >= 0:
                break
        large = end - _LARGE_SIZE
        is_large = large >= 0 and tail.startswith(_LARGE_END, large)
        field = tail[large + 32 : large + 40] if is_large else tail[end + 10 : end + 12]
        return int.from_bytes(field, "little")

    def why_unread(self, member: zipfile.ZipInfo) -> str | None:
        """Return what keeps a healthy member from being read. Raise if that is only damage."""
        is_encrypted = member.flag_bits & _IS_ENCRYPTED
        # zipfile does not bound what the other methods unpack at a time.
        if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and not is_encrypted:
            return None
        self._stream.seek(min(max(member.header_offset, 0), self._size))
        header = self._stream.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
        _, flags, method, _ = _LOCAL_HEADER.unpack(header)
        if (flags & _IS_ENCRYPTED, method) != (is_encrypted, member.compress_type):
            raise self._damage(f"{member.filename!r:.200} is stored in another way than it says")
        return "encrypted" if is_encrypted else "compressed by another method than deflate"

    def check_name(self, member: zipfile.ZipInfo) -> None:
        """Raise if the member's own header has another name. Other damage blocks only itself."""
        if not 0 <= member.header_offset <= self._size - _LOCAL_HEADER.size:
            return
        self._stream.seek(member.header_offset)
        magic, flags, _, length = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        name = self._stream.read(length).decode("utf-8" if flags & _IS_UTF8 else "cp437", "replace")
        if magic == b"PK\x03\x04" and name != member.orig_filename:
            raise self._damage(f"expected {name!r:.200}, found {member.orig_filename!r:.200}")
