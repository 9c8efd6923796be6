"""A binary file object, such as an `io.BytesIO` or a pipe, as a storage that has one file."""

from __future__ import annotations

import contextlib
import errno
import io
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

from checkpoint.errors import StorageError, UsageError, storage_errors
from checkpoint.storage.interface import (
    FETCH_WHOLE,
    Bytes,
    BytesFile,
    DiscardingFile,
    ReadFile,
    Storage,
    WriteFile,
)
from checkpoint.storage.local import LocalStorage


class FileObjectPath(str):
    """What messages call a file object. It carries the storage through which that is reached."""

    storage: Storage


def path_of(file: IO[bytes]) -> FileObjectPath:
    name = getattr(file, "name", None)
    path = FileObjectPath(name if isinstance(name, str) and name else f"<{type(file).__name__}>")
    if isinstance(file, io.TextIOBase):
        raise UsageError(f'{path}: expected a binary file, found a text file; add "b" to its mode')
    path.storage = _FileObjectStorage(file, str(path))
    return path


@contextlib.contextmanager
def _as_os_errors(file: IO[bytes]) -> Iterator[None]:
    try:
        yield
    except io.UnsupportedOperation as error:
        raise OSError(errno.EBADF, f"the file object was not opened for that ({error})") from None
    except ValueError:
        if not getattr(file, "closed", False):
            raise
        raise OSError(errno.EBADF, "the file object has been closed") from None


class _SeekableFile(ReadFile):
    """The rest of a file object, from where it stood."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self.path, self._file, self._lock = path, file, threading.Lock()
        self._start = file.tell()
        file.seek(0, io.SEEK_END)
        self.size = file.tell() - self._start

    def read(self, offset: int, size: int) -> bytes:
        self.read_into(offset, memoryview(buffer := bytearray(size)))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with storage_errors(f"read {self.path}"), _as_os_errors(self._file), self._lock:
            self._file.seek(self._start + offset)
            while buffer:
                if not (data := self._file.read(min(len(buffer), FETCH_WHOLE))):
                    raise OSError(errno.ESTALE, "it was cut short while being read")
                buffer[: len(data)], buffer = data, buffer[len(data) :]

    def replaced(self) -> bool:
        return False

    def close(self) -> None:
        pass  # Whoever opened the file object closes it.


class _AppendedFile(DiscardingFile):
    in_order = True

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._file = file

    def write(self, offset: int, *pieces: Bytes) -> None:
        with _as_os_errors(self._file):
            # Some file objects keep what they are given, and our buffers are used again.
            for piece in map(bytes, pieces):
                while piece:  # An unbuffered one may take only a part.
                    count = self._file.write(piece)
                    piece = piece[count:] if isinstance(self._file, io.RawIOBase) else b""

    def finish(self) -> None:
        with _as_os_errors(self._file):
            getattr(self._file, "flush", lambda: None)()


class _FileObjectStorage(Storage):
    tuning = LocalStorage.tuning

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._path = file, path
        self._opened: ReadFile | None = None

    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        if path != self._path:
            raise StorageError(f"{self._path} needs the file {path} beside it, so give its path")
        if self._opened is None:
            with _as_os_errors(self._file):
                can_seek = getattr(self._file, "seekable", lambda: False)()
                file = self._file
                self._opened = (
                    _SeekableFile(path, file) if can_seek else BytesFile(path, file.read())
                )
                if can_seek and not self._opened.size and file.tell():
                    raise UsageError(f"{path}: the file object is at its end; call seek(0) first")
        return self._opened

    def create(self, path: str) -> WriteFile:
        return _AppendedFile(self._file)

    def put(self, path: str, scratch: str) -> WriteFile:
        return self.create(path)

    def scratch_folder(
        self, target: str, tidy: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext("")

    def names_in(self, folder: str) -> list[str]:
        return []

    def is_file(self, path: str) -> bool:
        return path == self._path

    def is_folder(self, path: str) -> bool:
        return False

    def same_place(self, first: str, second: str) -> bool:
        return first == second

    def _needs_a_path(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"{self._path}: this needs a path, and not a file object")

    modified = remove = copy = share = make_folder = sync_folder = lock = _needs_a_path
