"""What the paths in a state file mean. Many were written on another machine."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable

from checkpoint.formats.bundle.index import DATA_SUFFIX, INDEX_SUFFIX
from checkpoint.formats.bundle.table import is_table
from checkpoint.formats.v1.shard_names import v1_files
from checkpoint.storage import Storage, pathnames
from checkpoint.storage.pathnames import is_url


def exists(storage: Storage, prefix: str) -> bool:
    """Tell whether there is a V2 or V1 checkpoint of this prefix."""
    return storage.is_file(prefix + INDEX_SUFFIX) or bool(v1_files(storage, prefix))


def is_another_programs(storage: Storage, index: str, names: Iterable[str]) -> bool:
    """Tell whether an .index file is no checkpoint's. `names` are those in its folder.

    Beside a data file it is a checkpoint's whatever it holds, so that damage is never passed over.
    """
    prefix = pathnames.basename(index).removesuffix(INDEX_SUFFIX)
    if any(name.startswith(prefix) and DATA_SUFFIX.match(name, len(prefix)) for name in names):
        return False
    with contextlib.closing(storage.open(index, fetch_whole=0)) as file:
        return not is_table(file)


def listed_path(storage: Storage, folder: str, listed: str) -> str | None:
    """Return the existing checkpoint that a state file's entry means, if there is one."""
    return next((p for p in meanings(folder, listed) if exists(storage, p)), None)


def meanings(folder: str, listed: str) -> list[str]:
    """Return what a state file's entry may mean, likeliest first. None is on another host.

    A file of that name in the folder comes first, so a copied run never reads its original.
    """
    if "\0" in listed:
        return []
    steps = [step for step in re.split(r"[/\\]", listed) if step != "."] or [""]
    paths = [pathnames.join(folder, steps[-1])] if steps[-1] else []
    foreign = is_url(listed) or listed.startswith(("//", "\\\\")) or re.match("[A-Za-z]:", listed)
    if len(steps) > 1 and not foreign:
        if steps[0] and ".." not in steps:
            paths.insert(0, pathnames.join(folder, *steps))
        elif not is_url(folder):
            paths.append(pathnames.join(folder, listed))
    return paths


def is_inside(storage: Storage, folder: str, name: str) -> bool:
    steps = name.split("/")
    if os.path.isabs(name) or ".." in steps or not steps[-1]:
        return False
    if len(steps) == 1:
        return True
    # A subfolder may be a link to elsewhere.
    home, real = storage.real_path(folder), storage.real_path(pathnames.join(folder, *steps[:-1]))
    return pathnames.join(real, "").startswith(pathnames.join(home, ""))
