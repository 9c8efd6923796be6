"""Everything the library raises or warns."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class CheckpointError(Exception):
    """Base of every error that the library raises for bad input."""

    def __str__(self) -> str:
        return "\n".join(map(printable, str(self.args[0] if self.args else "").split("\n")))


class StorageError(CheckpointError, OSError):
    """The file system refused or failed an operation. `errno` is the system's."""


class CheckpointNotFoundError(StorageError, FileNotFoundError):
    """A checkpoint, or one of its files, does not exist."""


class StoragePermissionError(StorageError, PermissionError):
    """The file system denied access."""


class CorruptCheckpointError(CheckpointError, ValueError):
    """A file is damaged, cut short or not a checkpoint."""


class MismatchError(CheckpointError, ValueError):
    """The checkpoint is whole but does not fit what it is being read into."""


class TensorNotFoundError(MismatchError, KeyError):
    """The checkpoint has no value of that name."""


class UnsavableError(CheckpointError, ValueError, TypeError):
    """An object or value has no saved form."""


class UsageError(CheckpointError, ValueError):
    """An argument is invalid."""


class UnmatchedError(CheckpointError, AssertionError):
    """An assertion of a restore status failed."""


class CheckpointWarning(UserWarning):
    """Something was left out or replaced, and the call went on."""


_silenced = contextvars.ContextVar("silenced", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop our own warnings, on this thread only."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


def warn(message: str) -> None:
    """Warn at the line of the first caller outside the library."""
    if _silenced.get():
        return
    frame, level = sys._getframe(), 1
    ours = ("checkpoint.", "trackable.", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(str(CheckpointError(message)), CheckpointWarning, stacklevel=level)


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Turn the system's errors into ours. `doing` is a phrase such as "write run/ckpt"."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise storage_error(doing, error) from error


def storage_error(doing: str, error: OSError) -> StorageError:
    kind = StorageError
    cause = error.strerror or str(error) or type(error).__name__
    if isinstance(error, FileNotFoundError):
        kind, cause = CheckpointNotFoundError, os.strerror(2)
    elif isinstance(error, PermissionError):
        kind = StoragePermissionError
    ours = kind(f"cannot {doing}: {cause}")
    ours.errno = error.errno
    return ours


def some_of(items: Sequence[str], limit: int = 5) -> str:
    """Join the first few items and count the rest."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def bullets(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join([heading, *lines])


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests near names, with a leading space, or ""."""
    import difflib

    lowered = name.lower()
    # Comparing is quadratic in the length of a name, and a hint is not worth seconds.
    candidates = [n for n in names if len(n) < 500][:100_000]
    near = [n for n in candidates if lowered and lowered in n.lower()][:3]
    near = near or difflib.get_close_matches(name[:500], candidates[:5000], n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key that puts layer_2 before layer_10."""
    parts = re.split("([0-9]+)", text)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(parts)]
