"""Joining and splitting paths. A URL has forward slashes, on Windows too."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from typing import Any

WEB_SCHEMES = ("http", "https")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def scheme_of(path: str) -> str:
    return path.partition("://")[0] if is_url(path) else ""


def _rules(path: str) -> Any:
    return posixpath if is_url(path) else os.path


def join(folder: str, *names: str) -> str:
    """On Windows a folder without backslashes gets none, so "run" gives "run/ckpt-1" everywhere."""
    joined = str(_rules(folder).join(folder, *names))
    return joined if os.sep == "/" or os.sep in folder else joined.replace(os.sep, "/")


def split(path: str) -> tuple[str, str]:
    folder, name = _rules(path).split(path)
    return folder, name


def dirname(path: str) -> str:
    return split(path)[0]


def basename(path: str) -> str:
    return split(path)[1]


def absolute(path: str) -> str:
    """Return a path that stays valid when the working folder changes."""
    return path if is_url(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path)


def is_same_folder(one: str, other: str) -> bool:
    if is_url(one) or is_url(other):
        return posixpath.normpath(one) == posixpath.normpath(other)
    with contextlib.suppress(OSError):  # It knows of mounts and of letter case, if both exist.
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def split_query(path: str) -> tuple[str, str]:
    """Return a web address up to its "?", and the rest. Names are joined to the first part."""
    address, mark, query = path.partition("?")
    return (address, mark + query) if scheme_of(path) in WEB_SCHEMES else (path, "")
