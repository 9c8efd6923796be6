"""Files on a mounted file system."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator

from checkpoint.errors import CorruptCheckpointError, StorageError, storage_error
from checkpoint.storage import system
from checkpoint.storage.interface import (
    FETCH_WHOLE,
    Bytes,
    Cache,
    ReadFile,
    RenamingStorage,
    Tuning,
    WriteFile,
)
from checkpoint.storage.locks import folder_lock
from checkpoint.storage.pathnames import absolute
from checkpoint.storage.staging_folder import staging_folder

_MAX_PIECES = 512
_MAX_CALL = 1 << 30  # Some systems refuse to move 2 GiB in one call.


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class LocalReadFile(ReadFile):
    _descriptor: int | None = None

    def __init__(self, path: str, hold: bool) -> None:
        self.path = path
        self._absolute = absolute(path)
        self._descriptor = os.open(path, os.O_RDONLY | system.OPEN_FLAGS)
        status = os.fstat(self._descriptor)
        self.size, self.identity = status.st_size, _identity(status)
        if not hold or not stat.S_ISREG(status.st_mode):
            self.close()
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file")

    def read(self, offset: int, size: int) -> bytes:
        if self._descriptor is not None and size <= _MAX_CALL:
            try:
                data = system.read_at(self._descriptor, size, offset)
            except OSError as error:
                raise storage_error(f"read {self.path}", error) from error
            if len(data) == size:
                return data
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            if self._descriptor is None:
                with contextlib.closing(LocalReadFile(self._absolute, hold=True)) as again:
                    if again.identity != self.identity:
                        raise OSError(errno.ESTALE, "it was replaced after it was opened")
                    return again.read_into(offset, buffer)
            while buffer:
                count = system.read_into_at(self._descriptor, buffer[:_MAX_CALL], offset)
                if count == 0:
                    raise CorruptCheckpointError(f"{self.path} was cut short while being read")
                buffer, offset = buffer[count:], offset + count
        except StorageError:
            raise
        except OSError as error:
            raise storage_error(f"read {self.path}", error) from error

    def cache(self) -> Cache:
        if self._descriptor is None:
            return Cache()
        return system.MappedCache(self._descriptor, self.size)

    def replaced(self) -> bool:
        try:
            return _identity(os.stat(self._absolute)) != self.identity
        except FileNotFoundError:
            return True

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self) -> None:
        self.close()


class LocalWriteFile(WriteFile):
    def __init__(self, path: str, durable: bool) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | system.OPEN_FLAGS
        self._descriptor = os.open(path, flags, 0o666)
        self._durable = durable

    def reserve(self, offset: int, size: int) -> None:
        system.preallocate(self._descriptor, offset, size)

    def write(self, offset: int, *pieces: Bytes) -> None:
        rest = [memoryview(piece) for piece in pieces if len(piece)]
        if (size := sum(map(len, rest))) >= system.HUGE_PAGE:
            system.prepare_pages(self._descriptor, offset, size)
        while rest:
            fitting = rest[:_MAX_PIECES] if len(rest[0]) <= _MAX_CALL else [rest[0][:_MAX_CALL]]
            count = system.write_at(self._descriptor, fitting, offset)
            offset += count
            while rest and count >= len(rest[0]):
                count -= len(rest.pop(0))
            if count:
                rest[0] = rest[0][count:]

    def written(self, offset: int, size: int) -> None:
        if self._durable:
            system.start_write_back(self._descriptor, offset, size)

    def finish(self) -> None:
        try:
            if self._durable:
                system.sync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)


class LocalStorage(RenamingStorage):
    tuning = Tuning(
        read_gap=1 << 14,
        batch_size=1 << 20,
        small_read=1 << 16,
        read_step=1 << 19,  # So that it is checksummed while it is still in the processor's cache.
        scratch_size=1 << 21,
        cheap_to_open=True,
    )

    def __init__(self, durable: bool = True) -> None:
        self.durable = durable

    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        return LocalReadFile(path, hold)

    def create(self, path: str) -> WriteFile:
        return LocalWriteFile(path, self.durable)

    @contextlib.contextmanager
    def put(self, path: str, scratch: str) -> Iterator[WriteFile]:
        staged, folder = os.path.join(scratch, "file"), os.path.dirname(path)
        with self.create(staged) as file:
            yield file
        with self.lock(folder):
            self.rename(staged, path)
            self.sync_folder(folder)

    def scratch_folder(
        self, target: str, tidy: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[str]:
        return staging_folder(self, target, tidy)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def can_reach(self, folder: str) -> bool:
        return self.is_folder(folder)

    def remove_folder_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # Other files are in it.
            os.rmdir(folder)

    def names_in(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder or ".")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def is_file(self, path: str) -> bool:
        return stat.S_ISREG(self._mode(path))

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(self._mode(path or "."))

    def _mode(self, path: str) -> int:
        # os.path.isfile would report a folder that we may not enter as having no checkpoint.
        try:
            return os.stat(path).st_mode
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EIO):
                raise
            return 0

    def same_place(self, first: str, second: str) -> bool:
        return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)

    def modified(self, path: str) -> float:
        return os.stat(path).st_mtime

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def copy(self, source: str, target: str) -> None:
        try:
            os.link(os.path.realpath(source), target)
        except OSError:  # No hard links here, or another device.
            with contextlib.closing(self.open(source)) as old, self.create(target) as new:
                for offset in range(0, old.size, 1 << 23):
                    new.write(offset, old.read(offset, min(1 << 23, old.size - offset)))

    def sync_file(self, path: str) -> None:
        if self.durable:
            self._sync(os.open(path, os.O_RDONLY | system.OPEN_FLAGS))

    def sync_folder(self, folder: str) -> None:
        if self.durable:
            self._sync(system.open_folder(folder))

    def _sync(self, descriptor: int | None) -> None:
        if descriptor is None:
            return
        try:
            system.sync(descriptor)
        except OSError as error:
            if error.errno not in system.UNSUPPORTED | {errno.EBADF}:
                raise
        finally:
            os.close(descriptor)

    def make_folder(self, folder: str) -> None:
        if not self.is_folder(folder):
            parent = os.path.dirname(folder.rstrip(os.sep))
            self.make_folder(parent)
            try:
                os.mkdir(folder)
            except FileExistsError:
                if not self.is_folder(folder):
                    raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder") from None
            self.sync_folder(parent)

    def lock(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return folder_lock(folder)
