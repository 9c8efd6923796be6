"""Standing in for a trainer's functions and methods, where it offers no hook."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.RLock()  # A signal handler may save in the middle of a save.


class _Patch:
    """All threads share it. One that has no stand-in of its own gets the original."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.stand_ins: dict[int, list[Callable[..., Any]]] = {}  # By thread, the innermost last.

        @functools.wraps(original)
        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            if own := self.stand_ins.get(threading.get_ident()):
                return own[-1](original, *arguments, **keywords)
            return original(*arguments, **keywords)

        self.dispatch = dispatch


_patches: dict[tuple[Any, str], _Patch] = {}


@contextlib.contextmanager
def in_this_thread(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a module's or a class's function to `stand_in`.

    That gets the original as its first argument. The last thread to leave puts the original back.
    """
    thread = threading.get_ident()
    with _lock:
        if (patch := _patches.get((owner, name))) is None:
            patch = _patches[owner, name] = _Patch(getattr(owner, name))
            setattr(owner, name, patch.dispatch)
        patch.stand_ins.setdefault(thread, []).append(stand_in)
    try:
        yield
    finally:
        with _lock:
            patch.stand_ins[thread].pop()
            if not any(patch.stand_ins.values()):
                del _patches[owner, name]
                if vars(owner)[name] is patch.dispatch:  # Otherwise the program has patched it too.
                    setattr(owner, name, patch.original)


@contextlib.contextmanager
def on_instance(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object that only this thread uses another method."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)
