"""Private folders in which a writer prepares files, and the removal of dead writers' ones."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator

from checkpoint.storage.interface import Storage
from checkpoint.storage.locks import holding

_NAME = re.compile(r"\.ckpt-staging-[0-9a-f]{16}")
_OWNER = "owner"  # Locked while the writer lives. It holds the name of what is being written.


@contextlib.contextmanager
def staging_folder(storage: Storage, target: str, tidy: Callable[[str], None]) -> Iterator[str]:
    """Yield an empty folder beside `target`, and remove it afterwards.

    First removes the folders of dead writers, calling `tidy` with the target each of them had.
    """
    folder, name = os.path.split(target)
    storage.make_folder(folder)
    staging = os.path.join(folder, f".ckpt-staging-{os.urandom(8).hex()}")
    with contextlib.ExitStack() as cleanup:
        with storage.lock(folder):  # Until our owner file is locked, we would look dead.
            for other in filter(_NAME.fullmatch, storage.names_in(folder)):
                with contextlib.suppress(OSError):  # It may belong to another user.
                    _remove_if_dead(folder, os.path.join(folder, other), tidy)
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            os.mkdir(staging)
            owner = os.open(os.path.join(staging, _OWNER), os.O_RDWR | os.O_CREAT, 0o666)
            cleanup.enter_context(holding(owner))
            os.write(owner, os.fsencode(name))
        yield staging


def _remove_if_dead(folder: str, staging: str, tidy: Callable[[str], None]) -> None:
    if os.path.islink(staging):
        return
    with contextlib.suppress(FileNotFoundError):
        owner = os.open(os.path.join(staging, _OWNER), os.O_RDWR)
        with holding(owner, wait=False) as dead:
            if not dead:
                return
            name = os.path.basename(os.fsdecode(os.read(owner, 4096)))
            if name and "\0" not in name:
                tidy(os.path.join(folder, name))
    shutil.rmtree(staging)
