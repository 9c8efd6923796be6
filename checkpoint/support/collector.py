"""Pausing the cycle collector, which would rescan every live object while we make many records.

Pause it only around work in memory, such as a walk or a plan. During I/O other threads make
garbage for as long as the disk takes.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator

from checkpoint.support.cleanup import always, guarded_context

_pauses: set[object] = set()  # One token for each block that has turned the collector off.


@guarded_context
def collector_paused() -> Iterator[None]:
    # Only a block that finds the collector on may touch it. If a block that found it off turned it
    # off again, it could do so just after another thread had ended its pause, and for good.
    if not gc.isenabled():
        yield
        return
    token = object()

    def resume() -> None:
        if token in _pauses:
            gc.enable()
            _pauses.discard(token)

    always(resume)
    try:
        _pauses.add(token)
        gc.disable()
        yield
    finally:
        resume()


def _resume_in_child() -> None:
    """A forked child, such as a data loader's worker, lacks the thread that would end a pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
