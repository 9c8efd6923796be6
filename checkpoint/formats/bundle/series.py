"""Series: the saves that may share data files with each other.

No folder is searched, because a name does not tell whose a checkpoint is. Each writer remembers the
incremental saves that it made, and the save that it resumed from.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Hashable
from typing import NamedTuple

from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.storage import Storage, absolute, pathnames
from checkpoint.storage.interface import RenamingStorage

MOST_SHARES_BETWEEN_CHECKS = 10
_SAVES_BETWEEN_TRIES = 10


class Earlier(NamedTuple):
    """The save to share with."""

    prefix: str
    is_of_this_run: bool  # Whether all the bytes in its files are known to be, dead ones included.


class Series:
    def __init__(self, is_one_run: bool, resumed: str | None) -> None:
        self._is_one_run = is_one_run
        # The latest prefixes, oldest first, each with the version of its index if we wrote that.
        self._saves: list[tuple[str, Hashable]] = [(resumed, None)] if resumed else []
        self._refusals = 0  # How many saves in a row could not link a file.
        self._saves_since_try = 0

    def add(self, prefix: str, version: Hashable) -> None:
        others = [each for each in self._saves if each[0] != prefix]
        self._saves = [*others, (prefix, version)][-MOST_SHARES_BETWEEN_CHECKS:]
        self._saves_since_try += 1

    def earlier(self, storage: Storage) -> Earlier | None:
        """Return the newest save that nobody has deleted or overwritten since."""
        for prefix, version in reversed(self._saves):
            if (found := storage.version_of(prefix + INDEX_SUFFIX)) and version in (None, found):
                return Earlier(prefix, self._is_one_run and version is not None)
        return None

    def shares_between_checks(self, storage: Storage) -> int:
        """A damaged file must be found before all the latest saves have been replaced.

        Counting those that are left works for whoever deletes them: a manager, a trainer or the
        caller. On a store each save has its own copy, and other bytes there are another version.
        """
        if not isinstance(storage, RenamingStorage):
            return MOST_SHARES_BETWEEN_CHECKS
        indexes = (prefix + INDEX_SUFFIX for prefix, _ in reversed(self._saves))
        return len(list(itertools.takewhile(storage.is_file, indexes)))

    def is_worth_trying(self) -> bool:
        """Where there are no links at all, comparing in every save would only slow it."""
        return self._refusals < 2 or self._saves_since_try >= _SAVES_BETWEEN_TRIES

    def note_link(self, is_made: bool) -> bool:
        """Return True if this is the first refusal since a link was last made."""
        is_first = not is_made and not self._refusals
        if is_made:
            self._refusals = 0
        elif self._saves_since_try or is_first:  # Several files of one save count once.
            self._refusals += 1
        self._saves_since_try = 0
        return is_first


class Member(NamedTuple):
    """A new save of a series."""

    series: Series
    prefix: str  # Where it ends up. A trainer's save is written elsewhere first.

    def join(self, storage: Storage, written: str) -> None:
        """Make the save, which has been committed at `written`, the newest of its series."""
        version = None
        with contextlib.suppress(OSError):  # The save has succeeded, whatever happens here.
            version = storage.version_of(written + INDEX_SUFFIX)
            version = version or storage.version_of(self.prefix + INDEX_SUFFIX)
        self.series.add(self.prefix, version)


class OwnSeries:
    """The series of one writer: a `Checkpoint` with its managers, or a trainer."""

    def __init__(self) -> None:
        self._series: dict[Hashable, Series] = {}
        self._resumed: str | None = None

    def note_resume(self, prefix: str) -> None:
        self._resumed = absolute(prefix)

    def numbered(self, prefix: str) -> Member:
        """For `name-<number>`, which we have numbered, so that the saves are surely of one run."""
        prefix = absolute(prefix)
        resumed = self._resumed and _unnumbered(self._resumed) == _unnumbered(prefix)
        return self._member(("numbered", _unnumbered(prefix)), prefix, True, bool(resumed))

    def of_trainer(self, prefix: str) -> Member:
        """For a prefix in one of the freely named folders in a trainer's own."""
        resumed = self._resumed and _outer_folder(self._resumed) == _outer_folder(prefix)
        return self._member(("trainer", _outer_folder(prefix)), prefix, True, bool(resumed))

    def named(self, prefix: str, across_folders: bool = True) -> Member:
        """For a name that the caller chose. Its numbers may count steps, or else customers."""
        prefix = absolute(prefix)
        resumed = self._resumed and _pattern(self._resumed) == _pattern(prefix)
        return self._member(_pattern(prefix, across_folders), prefix, False, bool(resumed))

    def _member(self, key: Hashable, prefix: str, is_one_run: bool, is_resumed: bool) -> Member:
        new = Series(is_one_run, self._resumed if is_resumed else None)
        return Member(self._series.setdefault(key, new), prefix)


_of_functions = OwnSeries()


def of_function(prefix: str) -> Member:
    """A function has no object to remember its saves, so the process does, for each folder."""
    return _of_functions.named(prefix, across_folders=False)


def _split(path: str) -> tuple[str, str]:
    return pathnames.split(path if pathnames.is_url(path) else os.path.normpath(path))


def _unnumbered(prefix: str) -> tuple[str, str]:
    folder, name = _split(prefix)
    return folder, re.sub("-[0-9]+$", "", name)


def _outer_folder(prefix: str) -> str:
    return pathnames.dirname(_split(prefix)[0])


def _pattern(prefix: str, across_folders: bool = False) -> tuple[str, ...]:
    folder, name = _split(prefix)
    return (_without_numbers(folder) if across_folders else folder), _without_numbers(name)


def _without_numbers(text: str) -> str:
    return re.sub("[0-9]+", "0", text)
