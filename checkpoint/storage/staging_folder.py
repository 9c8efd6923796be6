"""Private folders in which a writer prepares files, and cleanup after writers that died."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator

from checkpoint.storage import system
from checkpoint.storage.interface import Storage
from checkpoint.storage.locks import descriptor_of
from checkpoint.support.cleanup import always, guarded_context

if sys.platform == "win32":
    from checkpoint.storage import windows

_NAME = re.compile(r"\.ckpt-staging-[0-9a-f]{16}")
_OWNER = "owner"  # A file that names the target, and is locked while the writer lives.
_WRITER = "writer"  # A file that identifies the process, for file systems with unreliable locks.
_SURELY_DEAD_AFTER = 3600  # Seconds without a change.
# Listing a folder of many saves takes longer than a small save, so such a folder is swept for dead
# writers only at intervals.
_MANY_NAMES, _SWEEP_SECONDS = 100, 60
_JUNCTION = 0xA0000003

_ours: set[str] = set()
_next_sweeps: dict[str, float] = {}


def is_staging_folder(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


@guarded_context
def staging_folder(storage: Storage, target: str, tidy: Callable[[str], None]) -> Iterator[str]:
    """Yield an empty folder beside `target`, and remove it afterwards.

    First removes the folders of dead writers, calling `tidy` with the target each of them had.
    """
    folder, name = os.path.split(target)
    storage.make_folder(folder)
    staging = os.path.join(folder, f".ckpt-staging-{os.urandom(8).hex()}")
    place = os.path.realpath(staging)

    def remove() -> None:
        if place in _ours:
            with contextlib.suppress(OSError):  # The next save removes what is left.
                remove_tree(staging)
            _ours.discard(place)

    always(remove)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(remove)
        with storage.lock(folder):  # Until our owner file is locked, a sweep would think us dead.
            _sweep(storage, folder, tidy)
            _ours.add(place)
            os.mkdir(staging)
            with descriptor_of(os.path.join(staging, _WRITER), os.O_WRONLY | os.O_CREAT) as writer:
                os.write(writer, json.dumps([*system.process_identity(), place]).encode())
            flags = os.O_WRONLY | os.O_CREAT
            owner = cleanup.enter_context(descriptor_of(os.path.join(staging, _OWNER), flags))
            system.lock(owner)
            os.write(owner, os.fsencode(name))
        yield staging


def _sweep(storage: Storage, folder: str, tidy: Callable[[str], None]) -> None:
    place, now = os.path.realpath(folder), time.monotonic()
    if now < _next_sweeps.get(place, now):
        return
    if sys.platform == "win32":
        windows.sweep(folder)  # It comes first, because `tidy` deletes data that has no index.
    names = storage.names_in(folder)
    if len(names) > _MANY_NAMES:
        _next_sweeps[place] = now + _SWEEP_SECONDS
    for other in filter(is_staging_folder, names):
        with contextlib.suppress(OSError):  # It may belong to another user.
            _remove_if_dead(folder, os.path.join(folder, other), tidy)


def _remove_if_dead(folder: str, staging: str, tidy: Callable[[str], None]) -> None:
    if os.path.islink(staging) or os.path.realpath(staging) in _ours or _may_be_alive(staging):
        return
    with (
        contextlib.suppress(FileNotFoundError),
        descriptor_of(os.path.join(staging, _OWNER), os.O_RDWR) as owner,
    ):
        if not system.lock(owner, wait=False):
            return
        name = os.path.basename(os.fsdecode(os.read(owner, 4096)))
        if name and "\0" not in name:
            tidy(os.path.join(folder, name))
    remove_tree(staging)


def remove_tree(folder: str, outside: str | None = None) -> None:
    """Like `shutil.rmtree`, which if interrupted closes a descriptor twice and hides the Ctrl-C."""
    outside = os.path.dirname(folder) if outside is None else outside
    for path in [os.path.join(folder, name) for name in os.listdir(folder)]:
        status = os.lstat(path)
        # A junction of Windows looks like a folder, but what it leads to is not ours to delete.
        is_junction = getattr(status, "st_reparse_tag", None) == _JUNCTION
        if stat.S_ISDIR(status.st_mode) and not is_junction:
            remove_tree(path, outside)
        else:
            system.remove(path, outside)
    os.rmdir(folder)


def _may_be_alive(staging: str) -> bool:
    """Tell whether a folder's writer may be alive although its lock is free.

    On many shared file systems a lock holds on one machine only.
    """
    changes = [
        os.lstat(os.path.join(staging, name)).st_mtime for name in ["", *os.listdir(staging)]
    ]
    if time.time() - max(changes) > _SURELY_DEAD_AFTER:
        return False
    kernel = namespace = process = place = None
    with (
        contextlib.suppress(FileNotFoundError, ValueError, TypeError),
        descriptor_of(os.path.join(staging, _WRITER), os.O_RDONLY) as writer,
    ):
        kernel, namespace, process, place = json.loads(os.read(writer, 8192))
    our_kernel, our_namespace, our_process = system.process_identity()
    if kernel != our_kernel:
        return not system.is_on_this_machine(staging)
    is_visible = namespace == our_namespace and place == os.path.realpath(staging)
    return is_visible and process != our_process and system.is_running(process)
