"""Opening, replacing, deleting and locking on Windows, with the results that POSIX gives.

Windows differs in three ways. A file can be renamed or deleted only if everyone who has it open
allows that. A plain rename never replaces an open file. And on some file systems a deleted file
keeps its name until it is closed.
"""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import errno
import functools
import hashlib
import msvcrt
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Container, Iterator
from ctypes.wintypes import BOOL, DWORD, HANDLE, INT, LPCWSTR, LPVOID, WCHAR
from typing import Any, TypeVar

from checkpoint.support.cleanup import always, guarded_context

assert sys.platform == "win32"  # For other systems, mypy stops here.

T = TypeVar("T")

_READ, _WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_ALL = 7  # Others may read, write, rename and delete.
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FOLDERS_TOO, _THE_LINK_ITSELF = 0x02000000, 0x00200000
_FILE_RENAME_INFO_EX, _FIXED_DRIVE = 22, 3
_REPLACE, _POSIX_SEMANTICS, _EVEN_IF_READ_ONLY = 0x1, 0x2, 0x40
_ACCESS_DENIED, _SHARING_VIOLATION, _ALREADY_EXISTS = 5, 32, 183
_IN_USE = (_ACCESS_DENIED, _SHARING_VIOLATION)
_CANNOT_FLUSH = (1, _ACCESS_DENIED, 6, 50, 87)  # The ways to say that a folder has no such call.
INVALID_NAME = 123

# Virus scanners and the search index open each new file for a moment, and allow no rename.
_PATIENCE_SECONDS = 1.0
_LOCKED_BYTE = 1 << 30  # A lock keeps readers out too, so it lies beyond the content.
_DELETED = re.compile(r"\.ckpt-deleted-[0-9a-f]{16}")
_REPLACED = ".ckpt-replaced"
_CLOSE_IT = "a program has it open and lets no other change it; close it there"


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """Like `os.open` in binary mode, but the file can be renamed and deleted while it is open."""
    access = _READ | _WRITE if flags & os.O_RDWR else _WRITE if flags & os.O_WRONLY else _READ
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    creation = creation if flags & os.O_CREAT else _OPEN_EXISTING
    handle = _patiently(lambda: _open(path, access, creation), [_SHARING_VIOLATION])
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _winapi.CloseHandle(handle)
        raise


def replace(source: str, target: str) -> None:
    """Like `os.replace`, also if the target is open. The caller holds the folder's lock."""
    try:
        return _patiently(lambda: _replace_at_once(source, target))
    except OSError as error:
        is_in_use = error.errno in (errno.EACCES, errno.EBUSY)
        if not is_in_use or os.path.isdir(source) or not os.path.isfile(target):
            raise
    # This file system cannot replace an open file, so the old one makes way first. If we are
    # killed between the two renames, `sweep` puts it back.
    aside = target + _REPLACED
    try:
        _patiently(lambda: os.replace(target, aside))
        _patiently(lambda: os.replace(source, target))
    finally:
        with contextlib.suppress(OSError):
            _settle(aside)


def _replace_at_once(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except PermissionError:
        if not (os.path.isfile(target) and _rename_as_posix(source, target)):
            raise


def _rename_as_posix(source: str, target: str) -> bool:
    """NTFS can replace an open file since Windows 10. FAT and most network shares cannot."""
    flags = _REPLACE | _POSIX_SEMANTICS | _EVEN_IF_READ_ONLY
    return _rename_by_handle(source, target, _FILE_RENAME_INFO_EX, flags)


def _rename_by_handle(source: str, target: str, request: int, flags: int) -> bool:
    name = ctypes.create_unicode_buffer(os.path.abspath(target))

    class RenameInfo(ctypes.Structure):
        _fields_ = (("flags", DWORD), ("root", HANDLE), ("size", DWORD), ("name", type(name)))

    info = RenameInfo(flags, None, ctypes.sizeof(name) - ctypes.sizeof(WCHAR), name.value)
    call = _call("SetFileInformationByHandle", BOOL, HANDLE, INT, LPVOID, DWORD)
    handle = _open(source, _DELETE, _OPEN_EXISTING, _THE_LINK_ITSELF)
    try:
        return bool(call(handle, request, ctypes.byref(info), ctypes.sizeof(info)))
    finally:
        _winapi.CloseHandle(handle)


def remove(path: str, folder: str) -> None:
    """Free a file's name at once. While it is still open, it may stay in `folder` by another."""
    if os.path.isdir(path) and not os.path.islink(path):
        return os.unlink(path)  # This removes a junction, and refuses a real folder.
    deleted = os.path.join(folder, f".ckpt-deleted-{os.urandom(8).hex()}")
    _patiently(lambda: os.rename(path, deleted))
    with contextlib.suppress(OSError):  # A file that another program has mapped waits for `sweep`.
        _unlink(deleted)


def _unlink(path: str) -> None:
    try:
        os.unlink(path)
    except PermissionError:
        os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def is_deleted(name: str) -> bool:
    return bool(_DELETED.fullmatch(name))


def sweep(folder: str) -> None:
    """Finish what `replace` and `remove` have left. The caller holds the folder's lock."""
    for name in os.listdir(folder or "."):
        if name.endswith(_REPLACED):
            _settle(os.path.join(folder, name))  # A failure must stop the save: it may be an index.
        elif is_deleted(name):
            with contextlib.suppress(OSError):
                _unlink(os.path.join(folder, name))


def _settle(aside: str) -> None:
    """Give a file that made way its name back, or delete it if the new file has arrived."""
    try:
        _patiently(lambda: os.rename(aside, aside.removesuffix(_REPLACED)))
    except FileExistsError:
        remove(aside, os.path.dirname(aside))


def sync_folder(folder: str) -> None:
    try:
        handle = _open(folder, _WRITE, _OPEN_EXISTING, _FOLDERS_TOO)
        try:
            if not _call("FlushFileBuffers", BOOL, HANDLE)(handle):
                raise _last_error(folder)
        finally:
            _winapi.CloseHandle(handle)
    except OSError as error:
        if error.winerror not in (*_CANNOT_FLUSH, _SHARING_VIOLATION):
            raise


def try_lock(descriptor: int) -> bool:
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except OSError:
        return False
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
    return True


@guarded_context
def machine_lock(path: str) -> Iterator[None]:
    """Keep out this machine's other processes, since a folder itself cannot be locked.

    The lock is held by whoever created the kernel object of this name. That object vanishes with
    its last handle, so also when the holder dies.
    """
    name = "ckpt-" + hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest()
    held: list[int] = []

    def release() -> None:
        # One call into C, which no signal handler can split.
        list(map(_winapi.CloseHandle, map(list.pop, [held] * len(held))))

    always(release)
    try:
        while not _create_first(_namespace() + name, held):
            release()
            time.sleep(0.002)
        yield
    finally:
        release()


def _create_first(name: str, held: list[int]) -> bool:
    create = _call("CreateMutexW", ctypes.c_ssize_t, LPVOID, BOOL, LPCWSTR)
    ctypes.set_last_error(0)
    held.extend(filter(None, map(create, [None], [False], [name])))
    code = ctypes.get_last_error()
    if not held and code != _ACCESS_DENIED:  # That code means that another user has the lock.
        raise _last_error(name)
    return bool(held) and code != _ALREADY_EXISTS


@functools.cache
def _namespace() -> str:
    """All the sessions of a machine share the global one, but a sandboxed app may not use it."""
    held: list[int] = []
    if not _create_first(f"Global\\ckpt-{os.urandom(8).hex()}", held):
        return ""
    _winapi.CloseHandle(held.pop())
    return "Global\\"


def is_on_a_fixed_drive(path: str) -> bool:
    root = os.path.splitdrive(os.path.realpath(path))[0] + os.sep
    return bool(_call("GetDriveTypeW", DWORD, LPCWSTR)(root) == _FIXED_DRIVE)


def is_running(process: int) -> bool:
    try:
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, process)
    except OSError as error:
        return error.winerror == _ACCESS_DENIED
    try:
        return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
    finally:
        _winapi.CloseHandle(handle)


def _patiently(action: Callable[[], T], passing: Container[int] = _IN_USE) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return action()
        except PermissionError as error:
            is_late = time.monotonic() > deadline
            if is_late and error.winerror == _SHARING_VIOLATION:
                raise OSError(errno.EBUSY, _CLOSE_IT) from error
            if is_late or error.winerror not in passing:
                raise
        time.sleep(0.005)


def _open(path: str, access: int, creation: int, flags: int = 0) -> int:
    types = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    create = _call("CreateFileW", ctypes.c_ssize_t, *types)
    handle: int = create(os.fspath(path), access, _SHARE_ALL, None, creation, flags, None)
    if handle == -1:
        raise _last_error(path)
    return handle


def _last_error(path: str) -> OSError:
    code = ctypes.get_last_error()
    return OSError(0, ctypes.FormatError(code).rstrip(". \r\n"), path, code)


@functools.cache
def _call(name: str, result: Any, *arguments: Any) -> Any:
    call = ctypes.WinDLL("kernel32", use_last_error=True)[name]
    call.restype, call.argtypes = result, arguments
    return call
