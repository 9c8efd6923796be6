"""Everything the library raises or warns."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import functools
import inspect
import operator
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from checkpoint.support.cleanup import always, guarded_context
from checkpoint.support.phrases import as_message, redacted


class CheckpointError(Exception):
    """Base of every error that the library raises for bad input."""

    def __str__(self) -> str:
        return as_message(self.args[0] if self.args else "")

    def __repr__(self) -> str:
        return redacted(super().__repr__())


class StorageError(CheckpointError, OSError):
    """The file system refused or failed an operation. `errno` is the system's, if it gave one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**vars(self), "errno": self.errno}


class CheckpointNotFoundError(StorageError, FileNotFoundError):
    """A checkpoint, or one of its files, does not exist."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.errno = errno.ENOENT


class StoragePermissionError(StorageError, PermissionError):
    """The file system denied access."""


class CorruptCheckpointError(CheckpointError, ValueError):
    """A file is damaged, cut short or not a checkpoint."""


class TooLargeError(CheckpointError, ValueError):
    """A file is past one of the limits on input. It may well be whole, so no resume skips it."""


class OverLimit(TooLargeError):
    """A limit was passed. Whoever knows the file turns this into the error that names it."""

    def in_file(self, subject: str, advice: str = "") -> TooLargeError:
        return TooLargeError(f"{subject} is too large to read: {self}{advice and '. '}{advice}")

    def unsavable(self, subject: str, advice: str = "") -> UnsavableError:
        return UnsavableError(
            f"{subject} would be too large to read back: {self}{advice and '. '}{advice}"
        )


def over_limit(what: str, found: int | None, limit: int, unit: str) -> OverLimit:
    """`found` is None if the counting stopped at the limit."""
    count = f"over {limit:,}" if found is None else f"{found:,}"
    return OverLimit(f"{what} has {count} {unit}; the limit is {limit:,}")


def past_the_stack() -> OverLimit:
    """Return what a `RecursionError` means, for code that recurses on the nesting of its input."""
    return OverLimit(f"its nesting is past Python's recursion limit of {sys.getrecursionlimit():,}")


class MismatchError(CheckpointError, ValueError):
    """The checkpoint is whole but does not fit what it is being read into."""


class TensorNotFoundError(MismatchError, KeyError):
    """The checkpoint has no value of that name."""


class Misfit(Exception):
    """A saved value does not fit a live one. A restore reports all of these in one error."""


class UnsavableError(CheckpointError, ValueError, TypeError):
    """An object or value has no saved form."""


class UsageError(CheckpointError, ValueError):
    """An argument is invalid."""


class UnmatchedError(CheckpointError, AssertionError):
    """An assertion of a restore status failed."""


class CheckpointWarning(UserWarning):
    """Something was left out or replaced, and the call went on."""


_silenced = contextvars.ContextVar("silenced", default=False)


@guarded_context
def silenced() -> Iterator[None]:
    """Drop our own warnings, on this thread only."""
    put_back = functools.partial(_silenced.set, _silenced.get())
    always(put_back)
    try:
        _silenced.set(True)
        yield
    finally:
        put_back()


def warn(message: str) -> None:
    """Warn at the line of the first caller outside the library."""
    if _silenced.get():
        return
    frame, level = inspect.currentframe(), 1
    ours = ("checkpoint.", "trackable.", "contextlib")
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(as_message(message), CheckpointWarning, stacklevel=level)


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
        kind, cause = CheckpointNotFoundError, os.strerror(errno.ENOENT)
    elif isinstance(error, PermissionError):
        kind = StoragePermissionError
    ours = kind(f"cannot {doing}: {cause}")
    ours.errno = error.errno or ours.errno
    return ours


def positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"{name}: expected a positive integer, found {value!r}")
    return operator.index(value)
