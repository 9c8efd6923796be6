"""Access to local files, object stores and web servers. This layer parses no format."""

from __future__ import annotations

import os
import re
from typing import IO, TYPE_CHECKING, cast

from checkpoint.errors import UsageError
from checkpoint.storage.file_objects import FileObjectPath, path_of
from checkpoint.storage.interface import ReadFile, Storage, WriteFile
from checkpoint.storage.local import LocalStorage
from checkpoint.storage.pathnames import WEB_SCHEMES, absolute, is_url

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

__all__ = [
    "LocalStorage",
    "PathArg",
    "PathOrFile",
    "ReadFile",
    "Storage",
    "WriteFile",
    "absolute",
    "is_url",
    "path_or_file",
    "path_text",
    "storage_for",
]

PathArg = str | os.PathLike[str]
PathOrFile = PathArg | IO[bytes]


def path_text(path: PathArg) -> str:
    try:
        text = path if isinstance(path, str) else os.fsdecode(path)
    except TypeError:
        raise UsageError(f"expected a path, found {path!r}") from None
    if not text or "\0" in text:
        raise UsageError(f"expected a path, found {text!r}")
    if is_url(text):
        return _plain_url(text)
    # A URL that has lost a slash would be taken for a folder on this machine.
    if re.match(r"[A-Za-z][A-Za-z0-9+.:-]+:/", text.replace(os.sep, "/")):
        raise UsageError(
            f"{text}: expected scheme://... or a local path. pathlib.Path turns a URL's // into /, "
            "so pass it as a str; for a folder of this name, begin with ./"
        )
    return os.path.expanduser(text)


def path_or_file(given: PathOrFile) -> str:
    """Like `path_text`, but also take a file object. `storage_for` knows what this returns."""
    if isinstance(given, FileObjectPath):
        return given
    is_path = isinstance(given, str | bytes | os.PathLike)
    if not is_path and (hasattr(given, "read") or hasattr(given, "write")):
        return path_of(cast("IO[bytes]", given))
    return path_text(cast("PathArg", given))


def _plain_url(url: str) -> str:
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    # A local file must not go through fsspec, which neither syncs nor locks.
    if scheme in ("file", "local") and rest:
        path = re.sub("^localhost/", "/", rest)
        return path[1:] if os.name == "nt" and re.match("/[A-Za-z]:", path) else path
    # In an object store a doubled slash names another object, which no folder listing shows.
    return f"{scheme}://{rest if scheme in WEB_SCHEMES else re.sub('//+', '/', rest)}"


def storage_for(path: str, options: CheckpointOptions | None = None) -> Storage:
    if isinstance(path, FileObjectPath):
        return path.storage
    durable = options.durable if options else True
    if is_url(path):
        from checkpoint.storage.remote import RemoteStorage

        settings, threads = (options.storage_options, options.threads) if options else (None, None)
        return RemoteStorage(path, settings or {}, threads, durable)
    return LocalStorage(durable)
