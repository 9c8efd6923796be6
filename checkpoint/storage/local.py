"""Files on a mounted file system."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Iterator

from checkpoint.errors import CorruptCheckpointError, StorageError, storage_error
from checkpoint.storage import system
from checkpoint.storage.interface import Bytes, Cache, ReadFile, Storage, WriteFile, absolute

_MAX_PIECES = 512
_MAX_CALL = 1 << 30  # Some systems refuse to move 2 GiB in one call.

# A forked child, such as a data loader's worker, shares its parent's locks and would keep them
# alive after the parent let go or died. So it closes its copies.
_lock_descriptors: set[int] = set()
_folder_locks: dict[str, threading.RLock] = {}
_locked_folders: set[str] = set()


def _forget_locks() -> None:
    for descriptor in _lock_descriptors:
        os.close(descriptor)
    for table in (_lock_descriptors, _folder_locks, _locked_folders):
        table.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)


@contextlib.contextmanager
def holding(descriptor: int | None, wait: bool = True) -> Iterator[bool]:
    """Lock an open file or folder and close it afterwards. Yields whether the lock was taken."""
    if descriptor is None:
        yield False
        return
    try:
        _lock_descriptors.add(descriptor)
        yield system.lock(descriptor, wait)
    finally:
        if descriptor in _lock_descriptors:
            _lock_descriptors.discard(descriptor)
            os.close(descriptor)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class LocalReadFile(ReadFile):
    _descriptor: int | None = None

    def __init__(self, path: str, hold: bool) -> None:
        self.path = path
        self._absolute = absolute(path)
        self._descriptor = os.open(path, os.O_RDONLY | system.OPEN_FLAGS)
        status = os.fstat(self._descriptor)
        self.size, self._identity = status.st_size, _identity(status)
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
                    if again._identity != self._identity:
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
            return _identity(os.stat(self._absolute)) != self._identity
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


class LocalStorage(Storage):
    is_local = True
    read_gap = 1 << 14
    batch_size = 1 << 20

    def __init__(self, durable: bool = True) -> None:
        self.durable = durable

    def open(self, path: str, hold: bool = True) -> ReadFile:
        return LocalReadFile(path, hold)

    def create(self, path: str) -> WriteFile:
        return LocalWriteFile(path, self.durable)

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

    @contextlib.contextmanager
    def lock(self, folder: str) -> Iterator[None]:
        # The folder itself is the lock, so that no lock file is left behind.
        name = os.path.realpath(folder)
        with _folder_locks.setdefault(name, threading.RLock()):
            if name in _locked_folders:
                yield
                return
            try:
                _locked_folders.add(name)
                with holding(system.open_folder(folder)):
                    yield
            finally:
                _locked_folders.discard(name)
