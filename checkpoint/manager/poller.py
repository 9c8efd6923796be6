"""Waiting for new checkpoints in a folder that another process writes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from checkpoint.api.checkpoint_reader import latest_checkpoint
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg

_POLL_SECONDS = 1.0


def checkpoints_iterator(
    checkpoint_dir: PathArg,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
    options: CheckpointOptions | None = None,
) -> Iterator[str]:
    """Yield the newest checkpoint of a folder each time it changes; a slow consumer skips some.

    After `timeout` seconds without a new one it ends, unless `timeout_fn` returns False.
    """
    last = None
    waiting_since = time.monotonic()
    while True:
        latest = latest_checkpoint(checkpoint_dir, options=options)
        now = time.monotonic()
        if latest not in (None, last):
            assert latest is not None
            yield (last := latest)
            time.sleep(max(now + min_interval_secs - time.monotonic(), 0))
            waiting_since = time.monotonic()
        elif timeout is None or now < waiting_since + timeout:
            left = _POLL_SECONDS if timeout is None else waiting_since + timeout - now
            time.sleep(min(left, _POLL_SECONDS))
        elif timeout_fn is None or timeout_fn():
            return
        else:
            waiting_since = now
