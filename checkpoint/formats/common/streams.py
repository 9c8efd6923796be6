"""A storage's files as the streams that `zipfile` and other libraries read and write."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from checkpoint.errors import CheckpointError, CorruptCheckpointError, OverLimit, past_the_stack
from checkpoint.storage import ReadFile, Storage
from checkpoint.storage.interface import WriteFile


class _Stream(io.RawIOBase):
    def __init__(self, file: ReadFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._file.size - self._position, 0)]
        if view:
            self._file.read_into(self._position, view)
        self._position += len(view)
        return len(view)


class Window(ReadFile):
    """A file that is stored inside another. Closing it leaves the outer file open."""

    def __init__(self, file: ReadFile, offset: int, size: int) -> None:
        self.path, self.size, self._file, self._offset = file.path, size, file, offset

    def read(self, offset: int, size: int) -> bytes:
        return self._file.read(self._offset + offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.read_into(self._offset + offset, buffer)

    def replaced(self) -> bool:
        return self._file.replaced()

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def close(self) -> None:
        pass


class Writing(io.RawIOBase):
    """A new file as a stream that cannot seek."""

    def __init__(self, file: WriteFile) -> None:
        self._file, self._position = file, 0

    def write(self, data: Any) -> int:
        self._file.write(self._position, data)
        self._position += len(data)
        return len(data)


def stream_of(file: ReadFile, storage: Storage) -> io.BufferedReader:
    """Return a file as a buffered stream, which reads far ahead where each read is a request."""
    return io.BufferedReader(_Stream(file), storage.tuning.read_gap)


@contextlib.contextmanager
def blaming(path: str, part: str) -> Iterator[None]:
    """Report whatever another library's parser raises in the block as damage to the file."""
    try:
        yield
    except OverLimit as error:
        raise error.in_file(path) from None
    except RecursionError:
        raise past_the_stack().in_file(path) from None
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"{path}: cannot read {part}: {error!s:.200}") from None
