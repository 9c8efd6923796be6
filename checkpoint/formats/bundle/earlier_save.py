"""Finding the save that a new one probably has the most in common with.

A wrong guess only costs time, because nothing is shared until its bytes have been compared.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from checkpoint.formats.bundle.index import INDEX_SUFFIX, TRAINERS_PREFIX
from checkpoint.storage import Storage, absolute, pathnames
from checkpoint.storage.staging_folder import is_staging_folder
from checkpoint.support.phrases import natural

_MAX_CANDIDATES = 4  # How many saves' times are compared. On an object store each is a request.
# The last prefix written in each series: a folder, and a name without its numbers. Remembering it
# saves listing the folder.
_last_written: dict[tuple[str, str], str] = {}


def note_save(prefix: str) -> None:
    _last_written[_series(absolute(prefix))] = absolute(prefix)


def earlier_save(storage: Storage, prefix: str) -> str | None:
    """Search the folder of `prefix`, and then its sibling folders, as for run/step-100/model."""
    prefix = absolute(prefix)
    last = _last_written.get(_series(prefix))
    if last and storage.is_file(last + INDEX_SUFFIX):
        return last
    folder, name = pathnames.split(prefix)
    names = [
        n.removesuffix(INDEX_SUFFIX) for n in storage.names_in(folder) if n.endswith(INDEX_SUFFIX)
    ]
    alike = [each for each in names if _without_numbers(each) == _without_numbers(name)]
    # A numbered save looks only in its own series, so that a backup beside it stays independent.
    chosen = alike if alike or name != _without_numbers(name) else names
    found = [pathnames.join(folder, each) for each in sorted(chosen, key=natural)]
    return _newest(storage, found) or _newest(storage, _in_other_folders(storage, folder, name))


def _in_other_folders(storage: Storage, folder: str, name: str) -> list[str]:
    parent, own = pathnames.split(folder)
    # Once it is whole, a staged folder is moved to beside its staging folder.
    if is_staging_folder(pathnames.basename(parent)):
        parent = pathnames.dirname(parent)
    # The siblings of a folder of numbered saves are other runs, which should stay independent.
    if not own or name != _without_numbers(name) or parent.endswith(("://", ":/", ":")):
        return []
    others = [
        each
        for each in storage.names_in(parent)
        if name == TRAINERS_PREFIX or _without_numbers(each) == _without_numbers(own)
    ]
    return [pathnames.join(pathnames.join(parent, x), name) for x in sorted(others, key=natural)]


def _newest(storage: Storage, prefixes: Sequence[str]) -> str | None:
    present = (each for each in reversed(prefixes) if storage.is_file(each + INDEX_SUFFIX))
    asked = itertools.islice(present, _MAX_CANDIDATES)
    return max(asked, key=lambda each: storage.modified(each + INDEX_SUFFIX), default=None)


def _series(prefix: str) -> tuple[str, str]:
    folder, name = pathnames.split(prefix)
    return folder, _without_numbers(name)


def _without_numbers(name: str) -> str:
    return re.sub("[0-9]+", "", name)
