"""Where bytes live. This layer knows nothing of formats."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from checkpoint.errors import UsageError
from checkpoint.storage.base import ReadFile, Storage, WriteFile, absolute, is_url
from checkpoint.storage.local import LocalStorage

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

__all__ = [
    "LocalStorage",
    "PathArg",
    "ReadFile",
    "Storage",
    "WriteFile",
    "absolute",
    "is_url",
    "path_text",
    "storage_for",
]

PathArg = str | os.PathLike[str]


def path_text(path: PathArg) -> str:
    try:
        text = path if isinstance(path, str) else os.fsdecode(path)
    except TypeError:
        raise UsageError(f"expected a path, found {path!r}") from None
    if not text or "\0" in text:
        raise UsageError(f"expected a path, found {text!r}")
    return text


def storage_for(path: str, options: CheckpointOptions | None = None) -> Storage:
    if is_url(path):
        from checkpoint.storage.remote import RemoteStorage

        return RemoteStorage(path, (options and options.storage_options) or {})
    return LocalStorage(durable=options.durable if options else True)
