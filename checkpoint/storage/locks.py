"""Locks that the system drops when their holder dies."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from checkpoint.storage import system

_lock_descriptors: set[int] = set()
_folder_locks: dict[str, threading.RLock] = {}
_locked_folders: set[str] = set()


def _forget_locks() -> None:
    """Close the copies that a forked child, such as a data loader's worker, has of our locks.

    They would keep the locks alive after the parent had let go or died.
    """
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


@contextlib.contextmanager
def folder_lock(folder: str) -> Iterator[None]:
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
