"""Finding the files of a V1 checkpoint, which has no index that would list them."""

from __future__ import annotations

import contextlib
import fnmatch
import re

from checkpoint.errors import UsageError
from checkpoint.formats.bundle.index import DATA_SUFFIX
from checkpoint.formats.bundle.table import is_table
from checkpoint.storage import Storage, pathnames
from checkpoint.support.phrases import some_of

V1_SHARD = re.compile(r"-([0-9]{5,}|\?{5}|\*)-of-([0-9]{5,}|\?{5}|\*)\Z")
BESIDE_A_CHECKPOINT = re.compile(rf"(\.index|\.meta|{DATA_SUFFIX.pattern})\Z")
_WILDCARD = re.compile(r"[*?]")


def v1_files(storage: Storage, path: str) -> list[str]:
    """Return the files of a V1 checkpoint. `*` and `?` are wildcards, unless a name has them."""
    if not storage.lists_folders or not _WILDCARD.search(V1_SHARD.sub("", path)):
        return _v1_shards(storage, path)
    if shards := _v1_shards(storage, path):
        return shards
    found = [each for each in _matching(storage, path) if not BESIDE_A_CHECKPOINT.search(each)]
    found = list(filter(storage.is_file, found))
    # One table is enough, so that a damaged file among them is reported and not passed over.
    return found if any(has_footer(storage, each) for each in found) else []


def _matching(storage: Storage, pattern: str) -> list[str]:
    folder, name = pathnames.split(pattern)
    is_literal = not _WILDCARD.search(folder) or storage.is_folder(folder)
    return [
        pathnames.join(parent, each)
        for parent in ([folder] if is_literal else _matching(storage, folder))
        if storage.is_folder(parent)
        for each in sorted(storage.names_in(parent))
        if fnmatch.fnmatchcase(each, name.replace("[", "[[]"))
    ]


def _v1_shards(storage: Storage, path: str) -> list[str]:
    folder, name = pathnames.split(path)
    is_ours = name.endswith("-?????-of-?????")  # Some stores refuse even to look for such a name.
    literal = [path] if not is_ours and storage.is_file(path) else []
    shard = V1_SHARD.search(name)
    if shard is None and not literal and name.endswith("-*"):
        return _v1_shards(storage, path + "-of-*")
    if shard is None or (shard[1].isdigit() and not literal):
        return literal
    base = name[: shard.start()]
    matches = [V1_SHARD.match(n, len(base)) for n in storage.names_in(folder) if n.startswith(base)]
    found = [m for m in matches if m and fnmatch.fnmatchcase(m[2], shard[2])]
    counts = sorted({m[2] for m in found})
    if len(counts) > 1:
        raise UsageError(f"{path} matches several saves, of {some_of(counts)} shards; name one")
    names = {m.string for m in found}
    if found and counts[0].isdigit() and int(counts[0]) <= 100_000:
        # A shard that should be there is listed too: reading from it then names it as missing.
        absent = {f"{base}-{i:05d}-of-{counts[0]}" for i in range(int(counts[0]))} - names
        return [pathnames.join(folder, n) for n in [*sorted(names), *sorted(absent)]]
    return [pathnames.join(folder, n) for n in sorted(names)] or literal


def has_footer(storage: Storage, path: str) -> bool:
    with contextlib.suppress(PermissionError), contextlib.closing(storage.open(path)) as file:
        return is_table(file)
    return False
