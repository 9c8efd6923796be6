"""The calls that only some operating systems have, each with a fallback for the others."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checkpoint.storage.interface import Bytes, Cache

if sys.platform == "win32":
    from checkpoint.storage import windows

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

# The flags that open a folder to sync or lock it, or None where folders cannot be opened.
FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY if hasattr(os, "O_DIRECTORY") else None

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOLCK}
HUGE_PAGE = 1 << 21
_MADV_POPULATE_READ = 22
_SYNC_FILE_RANGE_WRITE = 2
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_TMPFS = 0x01021994
# ext4, XFS, Btrfs, tmpfs and overlayfs. On others, a lease may not hold back another machine.
_OWN_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, _TMPFS, 0x794C7630}
_FUSE = 0x65735546
_seek_lock = threading.Lock()


class File(io.FileIO):
    """A file that closes when it is dropped, with no warning and no Python code.

    A Ctrl-C that came during a `__del__` written in Python would be swallowed.
    """

    __del__ = io.FileIO.close

    def __init__(self, path: str, mode: str = "r") -> None:
        super().__init__(path, mode, opener=functools.partial(opener(), mode=0o666))


def opener() -> Callable[..., int]:
    """Return an `os.open` whose files can be renamed and deleted while they are open."""
    if sys.platform == "win32":
        return windows.open_file
    return os.open


def replace(source: str, target: str) -> None:
    if sys.platform == "win32":
        return windows.replace(source, target)
    os.replace(source, target)


def remove(path: str, folder: str) -> None:
    """Delete a file. On Windows an open one may wait in `folder` until it is closed."""
    if sys.platform == "win32":
        return windows.remove(path, folder)
    os.unlink(path)


def names_in(folder: str) -> list[str]:
    if sys.platform == "win32":
        return [name for name in os.listdir(folder) if not windows.is_deleted(name)]
    return os.listdir(folder)


def is_impossible_name(error: OSError) -> bool:
    """Tell whether an error says that no file can have the name."""
    if sys.platform == "win32" and error.winerror == windows.INVALID_NAME:
        return True
    return error.errno in (errno.ENOTDIR, errno.ENAMETOOLONG)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    with _seek_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def read_into_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    data = read_at(descriptor, len(buffer), offset)
    buffer[: len(data)] = data
    return len(data)


def write_at(descriptor: int, pieces: Sequence[Bytes], offset: int) -> int:
    if hasattr(os, "pwritev"):
        return os.pwritev(descriptor, pieces, offset)
    with _seek_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, pieces[0])


def preallocate(descriptor: int, offset: int, size: int) -> None:
    """Reserve disk space, so that writes are faster and a full disk fails before the first one."""
    # Not os.posix_fallocate, which writes zeros where the file system cannot reserve.
    call = _linux_call("fallocate", "int", "int", "int64", "int64")
    if call and size and call(descriptor, 0, offset, size) != 0:
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def mapped_pages(descriptor: int, offset: int, size: int) -> memoryview | None:
    """Put a reserved range in the page cache, and return a view of it that shows later writes.

    The kernel serializes writes to one file, but threads can allocate its pages in parallel here.
    """
    with contextlib.suppress(OSError, ValueError):
        on_a_local_disk = sys.platform == "linux" and os.major(os.fstat(descriptor).st_dev) != 0
        if on_a_local_disk and offset % HUGE_PAGE == size % HUGE_PAGE == 0:
            mapping = mmap.mmap(descriptor, size, prot=mmap.PROT_READ, offset=offset)
            mapping.madvise(mmap.MADV_HUGEPAGE)
            mapping.madvise(mmap.MADV_RANDOM)  # No read-ahead into another thread's range.
            if _advise(_address(mapping), size, _MADV_POPULATE_READ):
                return memoryview(mapping)
    return None


def load_pages(mapping: mmap.mmap, offset: int, size: int) -> bool:
    """Bring a range of a mapped file into memory. False if that fails, or cannot be asked for."""
    start = offset - offset % mmap.PAGESIZE
    return _advise(_address(mapping) + start, offset + size - start, _MADV_POPULATE_READ)


def private_mapping(descriptor: int, size: int) -> mmap.mmap | None:
    # Windows deletes no mapped file, so a mapping would hold up later saves and their rotation. It
    # also sets memory aside for the whole of a private mapping, which leaves little to gain.
    if sys.platform == "win32":
        return None
    mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # The disk is then read in long runs.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _advise(address: int, size: int, advice: int) -> bool:
    # mmap.madvise would hold the GIL, and so block the other threads.
    call = _linux_call("madvise", "void_p", "size_t", "int")
    return bool(call and call(address, size, advice) == 0)


def _address(mapping: mmap.mmap) -> int:
    return int(np.frombuffer(mapping, np.uint8).__array_interface__["data"][0])


def exchange(first: str, second: str) -> bool:
    """Give two files or folders each other's names in one step. False if that is not possible."""
    call = _linux_call("renameat2", "int", "char_p", "int", "char_p", "uint")
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return bool(call and call(*names, _RENAME_EXCHANGE) == 0)


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Let the disk work while we copy the next piece. A failure shows in the final fsync."""
    call = _linux_call("sync_file_range", "int", "int64", "int64", "uint")
    if call:
        call(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


class MappedCache(Cache):
    """Maps ranges of a file, which halves the cost of reading them.

    Touching a mapping kills the process if the disk fails or the file shrinks. So the pages are
    loaded by `madvise`, which reports failure, and we hold a read lease, which blocks any writer.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self._held = contextlib.ExitStack()
        self._bytes: memoryview | None = None
        self._lock = threading.RLock()
        self._in_core = _linux_call("mincore", "void_p", "size_t", "void_p")
        if not self._in_core or _file_system(descriptor) not in _OWN_FILE_SYSTEMS:
            return
        try:
            self._own = File(f"/proc/self/fd/{descriptor}")  # A lease belongs to one open file.
            self._held.callback(self._own.close)
            # A waiting writer sends us a signal. The default, SIGIO, kills; SIGURG is ignored.
            fcntl.fcntl(self._own, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._held.callback(_release_lease, self._own)
            mapping = mmap.mmap(self._own.fileno(), size, prot=mmap.PROT_READ)
            # With this advice the kernel reads the disk in long runs, and into huge pages.
            for advice in mmap.MADV_HUGEPAGE, mmap.MADV_SEQUENTIAL:
                with contextlib.suppress(OSError):
                    mapping.madvise(advice)
            self._bytes, self._address = memoryview(mapping), _address(mapping)
        except (OSError, ValueError):  # ValueError: the file has shrunk, as a plain read will say.
            self.close()

    @contextlib.contextmanager
    def view(self, offset: int, size: int) -> Iterator[memoryview | None]:
        if not self.is_unchanged() or not self._bytes:
            yield None
            return
        # Whole huge pages are mapped with one entry each, parts of them page by page.
        start = offset - offset % HUGE_PAGE
        stop = min(offset + size + -(offset + size) % HUGE_PAGE, len(self._bytes))
        try:
            faults = _major_faults()
            present = _advise(self._address + start, stop - start, _MADV_POPULATE_READ)
            self.has_read_the_disk = _major_faults() != faults
            yield self._bytes[offset : offset + size] if present else None
        finally:
            # Unmap the pages again, so that they do not count as this process's memory.
            _advise(self._address + start, stop - start, mmap.MADV_DONTNEED)

    def is_unchanged(self) -> bool:
        with self._lock:
            if self._bytes and fcntl.fcntl(self._own, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                self.close()  # A writer is waiting.
            return self._bytes is not None

    def lacks(self, offset: int, size: int) -> bool:
        """Check only the range's last page, because read-ahead may have loaded its first ones."""
        if not self._bytes:
            return False
        last, state = offset + size - 1, ctypes.c_ubyte()
        page = self._address + last - last % mmap.PAGESIZE
        return bool(self._in_core(page, 1, ctypes.byref(state)) == 0 and not state.value & 1)

    def close(self) -> None:
        with self._lock:
            self._bytes = None
            self._held.close()


def _major_faults() -> int:
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt


def _file_system(descriptor: int) -> int:
    status = (ctypes.c_uint32 * 64)()  # A struct statfs, which begins with the type's number.
    _linux_call("fstatfs", "int", "void_p")(descriptor, status)
    return int(status[0])


def _file_system_at(path: str) -> int | None:
    status, call = (ctypes.c_uint32 * 64)(), _linux_call("statfs", "char_p", "void_p")
    return int(status[0]) if call and call(os.fsencode(path), status) == 0 else None


def is_on_this_machine(path: str) -> bool:
    """Tell whether a path is known to be on a file system that no other machine writes to."""
    if sys.platform == "win32":
        return windows.is_on_a_fixed_drive(path)
    return _file_system_at(path) in _OWN_FILE_SYSTEMS


def is_on_fuse(descriptor: int) -> bool:
    return bool(_linux_call("fstatfs", "int", "void_p")) and _file_system(descriptor) == _FUSE


def is_in_memory(path: str) -> bool:
    return _file_system_at(path) == _TMPFS


def drop_from_cache(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def needs_writes_in_order(folder: str) -> bool:
    """Tell whether a folder is on FUSE, where a mounted object store may refuse to seek."""
    return _file_system_at(folder or ".") == _FUSE


def process_identity() -> tuple[str, int, int]:
    """Return ids for the running kernel, the PID namespace and this process."""
    return *_machine(), os.getpid()


@functools.cache
def _machine() -> tuple[str, int]:
    try:
        with File("/proc/sys/kernel/random/boot_id") as file:
            return file.readall().decode().strip(), os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        import socket

        return socket.gethostname(), 0


def is_running(process: object) -> bool:
    if type(process) is not int or not 0 < process < 2**31:
        return False
    if sys.platform == "win32":
        return windows.is_running(process)  # There the call below would signal the process.
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _release_lease(descriptor: File) -> None:
    # Closing the file would not end the lease if a child was forked meanwhile. The call fails
    # only if the lease has already run out.
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # On macOS, fsync stops at the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:  # ENOTTY is from network mounts.
                raise


def lock(descriptor: int, wait: bool = True) -> bool:
    """Take a lock that ends when its holder dies. Returns False if it is held or unsupported."""
    if sys.platform == "win32":
        return windows.try_lock(descriptor)  # Only a folder's lock is ever waited for.
    if fcntl is None:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in UNSUPPORTED | {errno.EAGAIN, errno.EACCES, errno.EBADF}:
            return False
        raise
    return True


@functools.cache
def _linux_call(name: str, *argument_types: str) -> Any:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    call = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if call:
        call.argtypes = [getattr(ctypes, f"c_{kind}") for kind in argument_types]
    return call
