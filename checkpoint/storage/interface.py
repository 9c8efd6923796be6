"""The narrow interface that every storage backend offers. Failures are `OSError`s."""

from __future__ import annotations

import abc
import os
import re
from contextlib import AbstractContextManager, nullcontext

from checkpoint.errors import CorruptCheckpointError

WEB_SCHEMES = ("http", "https")
Bytes = bytes | bytearray | memoryview


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def scheme_of(path: str) -> str:
    return path.partition("://")[0] if is_url(path) else ""


def absolute(path: str) -> str:
    """Return a path that stays valid when the working folder changes."""
    return path if is_url(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path)


class Cache:
    """One thread's way to the parts of a file that are in memory already. This one has none."""

    def view(self, offset: int, size: int) -> AbstractContextManager[memoryview | None]:
        """Give a range without copying it, or else None."""
        return nullcontext()

    def close(self) -> None:
        pass


class ReadFile(abc.ABC):
    """One version of one file. It never gives bytes of a file that later takes its name."""

    path: str
    size: int

    @abc.abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes. Raises a `CheckpointError`. Safe on several threads."""

    @abc.abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Like `read`, filling `buffer`."""

    def cache(self) -> Cache:
        return Cache()

    @abc.abstractmethod
    def replaced(self) -> bool:
        """Tell whether the path has stopped naming this file."""

    @abc.abstractmethod
    def close(self) -> None: ...


def check_size(file: ReadFile, limit: int) -> None:
    if file.size > limit:
        raise CorruptCheckpointError(
            f"{file.path} has {file.size:,} bytes; the limit for such a file is {limit:,}"
        )


class BytesFile(ReadFile):
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.size, self._data = path, len(data), data

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def replaced(self) -> bool:
        return False

    def close(self) -> None:
        pass


class WriteFile(abc.ABC):
    """A new file. As a context manager it is completed on success and dropped on failure."""

    @abc.abstractmethod
    def reserve(self, offset: int, size: int) -> None:
        """Announce bytes that are about to be written."""

    @abc.abstractmethod
    def write(self, offset: int, *pieces: Bytes) -> None:
        """Write pieces one after the other."""

    @abc.abstractmethod
    def written(self, offset: int, size: int) -> None:
        """Announce that a range is complete and may start on its way to the disk."""

    @abc.abstractmethod
    def finish(self) -> None: ...

    @abc.abstractmethod
    def abandon(self) -> None: ...

    def __enter__(self) -> WriteFile:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.abandon()
        else:
            self.finish()


class Storage(abc.ABC):
    # True: files are written at any offset and renamed atomically.
    # False, an object store: files are written in order and appear whole when finished.
    is_local: bool
    # Reads at most this far apart are cheaper as one, up to `batch_size` bytes in all.
    read_gap: int
    batch_size: int
    # How many threads keep it busy, if not one for each core.
    threads: int | None = None

    @abc.abstractmethod
    def open(self, path: str, hold: bool = True) -> ReadFile:
        """Open a file. Without `hold` it takes no descriptor, and fails if it is replaced."""

    @abc.abstractmethod
    def create(self, path: str) -> WriteFile: ...

    @abc.abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """List a folder; a missing one is empty."""

    @abc.abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abc.abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abc.abstractmethod
    def modified(self, path: str) -> float: ...

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file if it is there."""

    @abc.abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Give a file that will never change a second name, as cheaply as possible."""

    @abc.abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abc.abstractmethod
    def sync_folder(self, folder: str) -> None:
        """Make the names in a folder survive a power cut."""

    @abc.abstractmethod
    def lock(self, folder: str) -> AbstractContextManager[object]:
        """Keep other writers' commits out of a folder. A thread may take it again."""

    @abc.abstractmethod
    def same_place(self, first: str, second: str) -> bool:
        """Tell whether two paths are spellings of one name."""

    def read_bytes(self, path: str, limit: int) -> bytes:
        file = self.open(path)
        try:
            check_size(file, limit)
            return file.read(0, file.size)
        finally:
            file.close()

    def write_bytes(self, path: str, data: Bytes) -> None:
        with self.create(path) as file:
            file.reserve(0, len(data))
            file.write(0, data)
