"""Files on a mounted file system."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence

from checkpoint.errors import CorruptCheckpointError, StorageError, storage_error, storage_errors
from checkpoint.storage import system
from checkpoint.storage.interface import (
    FETCH_WHOLE,
    Bytes,
    Cache,
    DanglingLink,
    ReadFile,
    RenamingStorage,
    Tuning,
    WriteFile,
)
from checkpoint.storage.locks import descriptor_of, folder_lock
from checkpoint.storage.pathnames import absolute
from checkpoint.storage.staging_folder import staging_folder
from checkpoint.support.cleanup import always, guarded_context

if sys.platform == "win32":
    from checkpoint.storage import windows

_MAX_PIECES = 512
_MAX_CALL = 1 << 30  # Some systems refuse to move 2 GiB in one call.


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _status(path: str) -> os.stat_result | None:
    """Return None only if there is surely no such file. Any other failure is raised."""
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno != errno.ENOENT and not system.is_impossible_name(error):
            raise
        if error.errno == errno.ENOENT:
            _check_absence(path)
        return None


def _check_absence(path: str) -> None:
    """Raise if `path` is behind a dangling link or on a missing drive, where it may yet exist."""
    try:
        is_link = stat.S_ISLNK(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        parent = os.path.dirname(path)
        if parent == path:
            raise OSError(errno.ENODEV, f"the drive {path} does not exist") from None
        return _check_absence(parent) if parent else None
    try:
        if is_link:
            os.stat(path)
    except FileNotFoundError:
        raise DanglingLink(
            errno.ENOLINK,
            f"{path} is a link to {os.readlink(path)}, which does not exist; mount or fetch that",
        ) from None


class LocalReadFile(ReadFile):
    def __init__(self, path: str, hold: bool) -> None:
        self.path = path
        self._absolute = absolute(path)
        # Look first, because opening a named pipe would hang. O_NONBLOCK would prevent that too,
        # but it fails where a file server holds a lease that a plain open waits for.
        named = _status(path)
        if named is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not stat.S_ISREG(named.st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        self._file = system.File(path)
        opened = os.fstat(self._file.fileno())
        self.size, self.identity = opened.st_size, _identity(opened)
        self.version, self._modified = self.identity, opened.st_mtime_ns
        # On some mounts, `stat` and `fstat` give different inode numbers for the same file.
        self._identities = self.identity, _identity(named)
        if not hold:
            self.close()

    def read(self, offset: int, size: int) -> bytes:
        if not self._file.closed and size <= _MAX_CALL:
            try:
                data = system.read_at(self._file.fileno(), size, offset)
            except OSError as error:
                raise storage_error(f"read {self.path}", error) from error
            if len(data) == size:
                return data
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            if self._file.closed:
                with contextlib.closing(LocalReadFile(self._absolute, hold=True)) as again:
                    if again.identity != self.identity:
                        raise OSError(errno.ESTALE, "it was replaced after it was opened")
                    return again.read_into(offset, buffer)
            while buffer:
                count = system.read_into_at(self._file.fileno(), buffer[:_MAX_CALL], offset)
                if count == 0:
                    raise CorruptCheckpointError(f"{self.path} was cut short while being read")
                buffer, offset = buffer[count:], offset + count
        except StorageError:
            raise
        except OSError as error:
            raise storage_error(f"read {self.path}", error) from error

    def cache(self) -> Cache:
        return Cache() if self._file.closed else system.MappedCache(self._file.fileno(), self.size)

    def private_mapping(self) -> mmap.mmap | None:
        if self._file.closed:
            return None
        with storage_errors(f"map {self.path}"):
            self.check_unchanged()
            return system.private_mapping(self._file.fileno(), self.size)

    def drop_from_cache(self) -> None:
        if not self._file.closed:
            system.drop_from_cache(self._file.fileno())

    def replaced(self) -> bool:
        with storage_errors(f"read {self.path}"):
            status = _status(self._absolute)
        # While we hold the file open no other can reuse its inode, so its mtime need not match. On
        # an rclone mount the mtime keeps changing until the file has been uploaded.
        fields = slice(None if self._file.closed else -1)
        return not status or all(_identity(status)[fields] != x[fields] for x in self._identities)

    def check_unchanged(self) -> None:
        # An open file survives a rename over it, but `cp` and `torch.save` overwrite it in place.
        if self._file.closed:
            return  # Each read has reopened the file and checked its identity.
        with storage_errors(f"read {self.path}"):
            now = os.fstat(descriptor := self._file.fileno())
            # On a mount of an object store, a file's mtime keeps changing until it is uploaded.
            is_newer = now.st_mtime_ns != self._modified and not system.is_on_fuse(descriptor)
            if is_newer or now.st_size != self.size:
                raise OSError(errno.ESTALE, "it was written to after it was opened")

    def close(self) -> None:
        self._file.close()


class LocalWriteFile(WriteFile):
    def __init__(self, path: str, durable: bool) -> None:
        super().__init__()
        self.in_order = system.needs_writes_in_order(os.path.dirname(path))
        self._durable = durable
        self._file = system.File(path, "x" if self.in_order else "x+")
        always(self._file.close)
        self._descriptor = self._file.fileno()

    def store(self, offset: int, pieces: Sequence[memoryview]) -> memoryview:
        # The file's pages in the page cache are a stable copy of the pieces, at no extra cost.
        pages = system.mapped_pages(self._descriptor, offset, sum(map(len, pieces)))
        if pages is None:
            return super().store(offset, pieces)
        self.write(offset, *pieces)
        return pages

    def reserve(self, offset: int, size: int) -> None:
        system.preallocate(self._descriptor, offset, size)

    def write(self, offset: int, *pieces: Bytes) -> None:
        rest = [memoryview(piece) for piece in pieces if len(piece)]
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
            self._file.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class LocalStorage(RenamingStorage):
    tuning = Tuning(
        read_gap=1 << 14,
        batch_size=1 << 20,
        small_read=1 << 16,
        read_step=1 << 19,  # Small, so a step is checksummed while it is in the CPU cache.
        scratch_size=1 << 21,
        cheap_to_open=True,
    )

    def __init__(self, durable: bool = True) -> None:
        self.durable = durable

    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        return LocalReadFile(path, hold)

    def create(self, path: str) -> WriteFile:
        return LocalWriteFile(path, self.durable)

    @guarded_context
    def put(self, path: str, scratch: str) -> Iterator[WriteFile]:
        staged, folder = os.path.join(scratch, "file"), os.path.dirname(path)
        with self.create(staged) as file:
            yield file
        with self.lock(folder):
            self.copy_mode(path, staged)
            self.rename(staged, path)
            self.sync_folder(folder)

    def check_replaceable(self, path: str) -> None:
        with contextlib.suppress(DanglingLink):
            mode = self._mode(path)
            if mode and not stat.S_ISREG(mode):
                kind = "a folder" if stat.S_ISDIR(mode) else "a device, a pipe or a socket"
                raise OSError(errno.EEXIST, f"it is {kind}, and a file cannot take its place")

    def scratch_folder(
        self, target: str, tidy: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[str]:
        return staging_folder(self, target, tidy)

    def rename(self, source: str, target: str) -> None:
        system.replace(source, target)

    def make_way(self, path: str) -> None:
        if sys.platform == "win32":  # There a rename might first wait for the reader.
            self.remove(path)

    def copy_mode(self, model: str, path: str) -> None:
        with contextlib.suppress(DanglingLink):
            status = _status(model)
            own = os.stat(path) if status else None
            # A file with several hard links belongs to another save too, so its mode must stay.
            if status and own and own.st_nlink <= 1 and status.st_mode != own.st_mode:
                try:
                    os.chmod(path, stat.S_IMODE(status.st_mode))
                except OSError as error:  # Some mounts have one mode for all files.
                    if error.errno not in system.UNSUPPORTED | {errno.EPERM}:
                        raise

    def real_path(self, path: str) -> str:
        # Without `strict`, a link that cannot be examined just now would pass for a plain file.
        return os.path.realpath(path, strict=_status(path) is not None)

    def can_reach(self, folder: str) -> bool:
        return self.is_folder(folder)

    def remove_folder_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # The folder is not empty.
            os.rmdir(folder)

    def names_in(self, folder: str) -> list[str]:
        try:
            return system.names_in(folder or ".")
        except OSError as error:
            if error.errno != errno.ENOENT and not system.is_impossible_name(error):
                raise
            _status(folder or ".")
            return []

    def sizes_in(self, folder: str) -> dict[str, int]:
        sizes = {}
        for name in self.names_in(folder):
            with contextlib.suppress(DanglingLink):
                status = _status(os.path.join(folder, name))
                if status and stat.S_ISREG(status.st_mode):
                    sizes[name] = status.st_size
        return sizes

    def is_file(self, path: str) -> bool:
        return stat.S_ISREG(self._mode(path))

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(self._mode(path or "."))

    def _mode(self, path: str) -> int:
        status = _status(path)
        return status.st_mode if status else 0

    def same_place(self, first: str, second: str) -> bool:
        one, other = _status(first), _status(second)
        return bool(one and other and os.path.samestat(one, other))

    def modified(self, path: str) -> float:
        return os.stat(path).st_mtime

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            system.remove(path, os.path.dirname(path))

    def copy(self, source: str, target: str) -> None:
        try:
            os.link(os.path.realpath(source), target)
        except OSError:  # No hard links here, or another device.
            with contextlib.closing(self.open(source)) as old:
                self.write_copy(target, old)

    def share(self, source: str, target: str) -> bool:
        try:
            os.link(os.path.realpath(source), target)
        except FileNotFoundError:
            raise
        except OSError as error:
            if error.errno == errno.EMLINK:  # Too many links. Later saves can link to a fresh copy.
                raise FileNotFoundError(f"{source} can have no more names") from error
            return False
        self.sync_file(target)  # The save that wrote it may not have been durable.
        return True

    def sync_file(self, path: str) -> None:
        if self.durable:
            # Windows syncs a file only through a descriptor that can write.
            must_write = sys.platform == "win32" and os.access(path, os.W_OK)
            self._sync(path, os.O_WRONLY if must_write else os.O_RDONLY)

    def sync_folder(self, folder: str) -> None:
        if sys.platform == "win32" and self.durable:
            windows.sync_folder(folder or ".")
        elif self.durable and system.FOLDER_FLAGS is not None:
            self._sync(folder or ".", system.FOLDER_FLAGS)

    def _sync(self, path: str, flags: int) -> None:
        with descriptor_of(path, flags) as descriptor:
            try:
                system.sync(descriptor)
            except OSError as error:
                if error.errno not in system.UNSUPPORTED | {errno.EBADF}:
                    raise

    def make_folder(self, folder: str) -> None:
        if not self.is_folder(folder):
            parent = os.path.dirname(folder.rstrip(os.sep))
            if parent.rstrip(os.sep) == folder.rstrip(os.sep):
                raise OSError(errno.ENODEV, f"the drive {folder} does not exist")
            self.make_folder(parent)
            try:
                os.mkdir(folder)
            except FileExistsError:
                if not self.is_folder(folder):
                    raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder") from None
            self.sync_folder(parent)

    def lock(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return folder_lock(folder)
