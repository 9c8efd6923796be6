"""`CheckpointOptions`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from checkpoint.errors import UsageError, positive


@attrs.frozen(kw_only=True)
class CheckpointOptions:
    """How a save or a restore runs. docs/api.md describes each field."""

    durable: bool = True
    verify_first: bool = True
    enable_async: bool = False
    max_shard_size: int | None = None
    threads: int | None = None
    progress: Callable[[int, int], object] | None = None
    process_group: Any = None
    # These may hold credentials, so they are left out of the repr.
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        for name in "max_shard_size", "threads":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, positive(name, value))


DEFAULTS = CheckpointOptions()


def refuse_async(options: CheckpointOptions) -> None:
    if options.enable_async:
        raise UsageError("enable_async needs a Checkpoint, which holds the snapshot and has sync()")
