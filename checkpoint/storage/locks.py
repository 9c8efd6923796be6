"""Locks that the system drops when their holder dies."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator

from checkpoint.storage import system
from checkpoint.support.cleanup import always, guarded_context
from checkpoint.support.turns import Turns

if sys.platform == "win32":
    from checkpoint.storage import windows

_open: dict[int, list[int]] = {}
_turns: dict[str, Turns] = {}
_last_held: dict[str, list[int]] = {}  # By folder.


def _close(held: list[int]) -> None:
    # Popping the descriptor and closing it are one call into C, which no signal handler can split.
    list(map(os.close, map(list.pop, [held] * len(held))))
    _open.pop(id(held), None)


def _close_copies() -> None:
    """Close the lock descriptors that a forked child, such as a data loader's worker, inherits.

    They would keep the locks held after the parent had released them or died.
    """
    for held in list(_open.values()):
        _close(held)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_copies)


@guarded_context
def descriptor_of(path: str, flags: int, held: list[int] | None = None) -> Iterator[int]:
    """Open a file or folder to lock or sync it. The descriptor is in `held` while it is open."""
    held = [] if held is None else held
    always(lambda: _close(held))
    try:
        _open[id(held)] = held
        held.extend(map(system.opener(), [path], [flags], [0o666]))  # One call, as in `_close`.
        yield held[0]
    finally:
        _close(held)


@guarded_context
def thread_lock(name: str) -> Iterator[bool]:
    """Keep other threads out. Yields False if this call has the lock already."""
    turns = _turns.setdefault(name, Turns())
    if turns.is_joined_by_this_call():
        yield False
    elif turns.is_joined():
        raise OSError(
            errno.EDEADLK,
            "this call came from inside another one that writes there, as from a signal handler. "
            "To save on a signal, use SaveOnSignal",
        )
    else:
        with turns.taken():
            yield True


def holds_up(thread: int | None) -> bool:
    """Tell whether `thread` is waiting behind the current thread for one of these locks."""
    return any(turns.holds_up(thread) for turns in list(_turns.values()))


@guarded_context
def folder_lock(folder: str) -> Iterator[None]:
    # The folder itself is the lock, so that no lock file is left behind.
    name = os.path.realpath(folder)
    with thread_lock(name) as is_outermost:
        if sys.platform == "win32" and is_outermost:
            with windows.machine_lock(name):
                yield
        elif is_outermost and system.FOLDER_FLAGS is not None:
            # If Ctrl-C kept the last holder from closing its descriptor, we would wait for ever.
            _close(_last_held.get(name, []))
            _last_held[name] = []
            with descriptor_of(folder or ".", system.FOLDER_FLAGS, _last_held[name]) as descriptor:
                system.lock(descriptor)
                yield
        else:
            yield
