"""The list of a tar archive's members.

`tarfile` decodes each header. It is not left to walk them, because it takes memory for whatever
size an extended header claims.
"""

from __future__ import annotations

import contextlib
import posixpath
import tarfile
from typing import NamedTuple

from checkpoint.errors import CorruptCheckpointError, over_limit
from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.storage import ReadFile, Storage

MAX_MEMBERS, _MAX_EXTENDED = 100_000, 1 << 16
_BLOCK = tarfile.BLOCKSIZE
# Such an entry says more about the member after it, or about the whole archive.
_EXTENDED = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class TarMember(NamedTuple):
    offset: int
    size: int
    is_plain: bool  # False for a link, a device or a sparse file.


def tar_members(file: ReadFile, storage: Storage) -> dict[str, TarMember]:
    """Return all but the folders. Of two members with one name, the later counts."""
    stream, position = stream_of(file, storage), 0
    members: dict[str, TarMember] = {}
    stated: dict[bytes, bytes] = {}
    with blaming(file.path, "its list of members"):
        for _ in range(2 * MAX_MEMBERS):  # A member may have an extended header.
            stream.seek(position)
            header = stream.read(_BLOCK)
            if not any(header):
                return members
            entry = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
            is_extended = entry.type in _EXTENDED
            size = entry.size if is_extended else int(stated.get(b"size", entry.size))
            size = 0 if entry.isdir() or entry.islnk() or entry.issym() else size
            start = position + _BLOCK
            if not 0 <= size <= file.size - start:
                raise ValueError("it is damaged or was cut short, as by an unfinished download")
            position = start + size + -size % _BLOCK
            if not is_extended:
                name = stated[b"path"].decode(errors="replace") if b"path" in stated else entry.name
                is_sparse = entry.issparse() or any(b".sparse." in key for key in stated)
                if not entry.isdir():
                    is_plain = entry.isreg() and not is_sparse
                    members[posixpath.normpath(name)] = TarMember(start, size, is_plain)
                stated = {}
            elif size > _MAX_EXTENDED:
                raise over_limit("an extended header", size, _MAX_EXTENDED, "bytes")
            elif entry.type == tarfile.GNUTYPE_LONGNAME:
                stated[b"path"] = stream.read(size).rstrip(b"\0")
            elif entry.type == tarfile.XHDTYPE:
                stated = _records(stream.read(size))
        raise over_limit("it", None, MAX_MEMBERS, "members")


def tar_names(storage: Storage, path: str) -> list[str]:
    """Return the names in a tar archive, or none if it is damaged."""
    with contextlib.closing(storage.open(path, fetch_whole=0)) as file:
        try:
            return list(tar_members(file, storage))
        except CorruptCheckpointError:
            return []


def _records(data: bytes) -> dict[bytes, bytes]:
    """Each is "LENGTH KEY=VALUE" and a newline, where the length counts all of that."""
    found, at = {}, 0
    while at < len(data):
        space = data.index(b" ", at)
        stop = at + int(data[at:space])
        if not space < stop <= len(data):
            raise ValueError("an extended header is damaged")
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        found[key], at = value, stop
    return found
