"""Pausing the cycle collector, which would rescan every live object while we make many records.

Pause it only around work in memory, such as a walk or a plan. A pause during I/O would let other
threads' garbage pile up for as long as the disk takes.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator

from checkpoint.support.cleanup import always, guarded_context

_pauses: set[object] = set()  # One token for each block that has turned the collector off.


@guarded_context
def collector_paused() -> Iterator[None]:
    # Only a block that finds the collector on may touch it. A block that found it off and restored
    # that state could do so just after another thread's pause ended, and leave it off for good.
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
    """End all pauses in a forked child, such as a data loader's worker, where no thread would."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
