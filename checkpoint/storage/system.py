"""Every call that only some operating systems have, with what stands in for it elsewhere."""

from __future__ import annotations

import errno
import functools
import os
import sys
import threading
from typing import Any

from checkpoint.storage.base import Bytes

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

# O_NONBLOCK: opening a named pipe must not hang. It changes nothing for a regular file.
OPEN_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOLCK}
_SYNC_FILE_RANGE_WRITE = 2
_seek_lock = threading.Lock()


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


def write_at(descriptor: int, data: Bytes, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, offset)
    with _seek_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def preallocate(descriptor: int, offset: int, size: int) -> None:
    """Reserve disk space: later writes are faster, and a full disk shows before any is made."""
    # Not os.posix_fallocate, which writes zeros where the file system cannot reserve.
    call = _linux_call("fallocate", "int", "int", "int64", "int64")
    if call and size and call(descriptor, 0, offset, size) != 0:
        import ctypes

        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Let the disk work while we copy the next piece. A failure shows in the final fsync."""
    call = _linux_call("sync_file_range", "int", "int64", "int64", "uint")
    if call:
        call(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There fsync stops at the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise


def open_folder(folder: str) -> int | None:
    """Return a descriptor to sync or lock, or None where folders have none."""
    if not hasattr(os, "O_DIRECTORY"):
        return None
    return os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY)


def lock(descriptor: int, wait: bool = True) -> bool:
    """Take a lock that the system drops when its holder dies. False: held, or no such locks."""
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
    import ctypes

    call = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if call:
        call.argtypes = [getattr(ctypes, f"c_{kind}") for kind in argument_types]
    return call
