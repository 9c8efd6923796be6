"""A storage's file as the seekable stream that `zipfile` and other libraries read."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from checkpoint.errors import CheckpointError, CorruptCheckpointError
from checkpoint.storage import ReadFile, Storage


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


def stream_of(file: ReadFile, storage: Storage) -> io.BufferedReader:
    """Where each read costs a request, the stream reads ahead."""
    return io.BufferedReader(_Stream(file), storage.tuning.read_gap)


@contextlib.contextmanager
def blaming(path: str, part: str) -> Iterator[None]:
    """Parsers of other libraries raise all kinds of errors for a damaged file."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"{path}: cannot read {part}: {error!s:.200}") from None
