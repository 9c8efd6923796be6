"""`CheckpointOptions`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from checkpoint.errors import UsageError


def _positive(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None and not (isinstance(value, int | np.integer) and value > 0):
        raise UsageError(f"{field.name}: expected a positive integer or None, found {value!r}")


@attrs.frozen(kw_only=True)
class CheckpointOptions:
    """How a save or a restore runs. docs/api.md describes each field."""

    durable: bool = True
    verify_first: bool = True
    enable_async: bool = False
    max_shard_size: int | None = attrs.field(default=None, validator=_positive)
    threads: int | None = attrs.field(default=None, validator=_positive)
    progress: Callable[[int, int], object] | None = None
    process_group: Any = None
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, repr=False)  # Secrets.


DEFAULTS = CheckpointOptions()
