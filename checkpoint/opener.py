"""The one opener: from a path as people give it to an open checkpoint of any format."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from checkpoint.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    silenced,
    storage_errors,
    warn,
)
from checkpoint.formats import registry
from checkpoint.formats.bundle.index import DATA_SUFFIX, INDEX_SUFFIX, STATE_FILE, TRAINERS_PREFIX
from checkpoint.formats.common import diagnosis
from checkpoint.formats.format import Candidate
from checkpoint.formats.source import Source
from checkpoint.formats.v1 import shard_names
from checkpoint.runs import listing
from checkpoint.storage import PathArg, Storage, path_text, pathnames, storage_for
from checkpoint.support.phrases import some_of

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions


_RETRIES = 2
_STEP_FOLDER = re.compile(r"(\D*)([0-9]{1,18})")
_UNFINISHED = re.compile("tmp", re.IGNORECASE)


class OpenPrefix(str):
    """A path that stays tied to the save that was opened through it. Its maker closes that."""

    source: Source


def open_source(
    path: PathArg, options: CheckpointOptions | None = None, preferred_shard: int | None = None
) -> Source:
    if isinstance(path, OpenPrefix):
        return path.source
    given = path_text(path)
    storage = storage_for(given, options)  # It adds the query of a web address to each request.
    given = pathnames.split_query(given)[0]
    retries = _RETRIES
    with storage_errors(f"read {given}"):
        while True:
            resolved = resolve(storage, given)
            try:
                return _open(Candidate(storage, resolved, preferred_shard))
            except FileNotFoundError:
                # A manager may have deleted the folder's latest save just after we found it.
                if not retries or resolved == given:
                    raise
                retries -= 1


@contextlib.contextmanager
def opened(
    path: PathArg, options: CheckpointOptions | None = None, preferred_shard: int | None = None
) -> Iterator[Source]:
    """Open a checkpoint for the length of a block. That of an `OpenPrefix` stays open after it."""
    source = open_source(path, options, preferred_shard)
    with contextlib.nullcontext() if isinstance(path, OpenPrefix) else source:
        yield source


def _open(candidate: Candidate) -> Source:
    recognized = next((each for each in registry.formats() if each.recognizes(candidate)), None)
    # If the content is of no format, the one that the name suggests can best say what is wrong.
    if found := recognized or registry.format_of_name(candidate.path):
        return found.open(candidate)
    with contextlib.closing(candidate.storage.open(candidate.path)) as file:
        raise CorruptCheckpointError(diagnosis.not_a_table(file, "a checkpoint of a known format"))


def resolve(storage: Storage, path: str) -> str:
    """Return the prefix, file or pattern of V1 shards that `path` stands for.

    A prefix comes before a file of the same name, so a path that a save returns means that save.
    """
    if storage.is_file(path + INDEX_SUFFIX):
        _warn_of_newer_file(storage, path)
        return path
    # A web server may answer a folder's address with a page, which then looks like a file.
    if storage.is_file(path) and (storage.lists_folders or not listing.is_folder(storage, path)):
        return _resolve_file(storage, path)
    if listing.is_folder(storage, path):
        return _resolve_folder(storage, path)
    for pattern in (path, path + "-?????-of-?????"):
        if shard_names.v1_files(storage, pattern):
            return pattern
    raise CheckpointNotFoundError(listing.explain_absence(storage, path))


def _warn_of_newer_file(storage: Storage, prefix: str) -> None:
    index, is_newer = prefix + INDEX_SUFFIX, False
    with contextlib.suppress(OSError):
        if storage.tuning.cheap_to_open and storage.is_file(prefix):
            is_newer = storage.modified(prefix) > storage.modified(index)
    if is_newer:
        warn(f"reading {index}, although the file {prefix} is newer; rename one of the two")


def warn_of_hidden_folder(storage: Storage, prefix: str) -> None:
    """Call this before writing `prefix`, which would then come before a folder of that name."""
    hidden = None
    with contextlib.suppress(OSError, CheckpointError), silenced():
        hidden = _resolve_folder(storage, prefix) if storage.is_folder(prefix) else None
    if hidden:
        warn(
            f"{prefix} is a folder that holds {hidden}, which this save does not change. The save "
            "is written beside the folder, and reading that path will give it instead. To write "
            "into the folder, name a prefix inside it"
        )


def _resolve_file(storage: Storage, path: str) -> str:
    folder, name = pathnames.split(path)
    prefix = shard_names.BESIDE_A_CHECKPOINT.sub("", path)
    if prefix != path and listing.exists(storage, prefix):
        return prefix
    if DATA_SUFFIX.search(path):
        raise CheckpointNotFoundError(
            f"{prefix}{INDEX_SUFFIX} is missing, and {name} cannot be read without it"
        )
    describes_folder = name in (*listing.SAVED_MODEL_FILES, STATE_FILE)
    # Looking at the name first spares most calls the import of every format.
    if (name.startswith((".", "_")) and name in _markers()) or (
        name.endswith(".distcp") and _is_marked(storage, folder)
    ):
        return _resolve_folder(storage, folder)
    if describes_folder and not shard_names.has_footer(storage, path):
        return _resolve_folder(storage, folder)
    return path


def _markers() -> set[str]:
    return {name for each in registry.formats() for name in each.markers}


def _is_marked(storage: Storage, folder: str) -> bool:
    return any(storage.is_file(pathnames.join(folder, name)) for name in _markers())


def _latest_step(storage: Storage, folder: str, names: list[str]) -> str | None:
    """Other libraries' managers give each save a folder, whose name ends in its step."""
    steps = [m for m in map(_STEP_FOLDER.fullmatch, names) if m and not _UNFINISHED.search(m[0])]
    if len({match[1] for match in steps}) != 1:
        return None
    paths = (pathnames.join(folder, m[0]) for m in sorted(steps, key=lambda m: -int(m[2])))
    for path in paths:
        if _is_marked(storage, path):
            return path
        if storage.is_file((prefix := pathnames.join(path, TRAINERS_PREFIX)) + INDEX_SUFFIX):
            return prefix
    return None


def _files_in(names: list[str]) -> list[str]:
    """Return the names that are likeliest to be the checkpoint."""
    formats = list(registry.formats())
    if usual := [name for each in formats for name in each.usual_names if name in names]:
        return [name for name in usual if name.startswith(usual[0].removesuffix(".index.json"))]
    files: list[str] = []
    for each in formats:
        by_suffix = ([n for n in names if n.lower().endswith(end)] for end in each.suffixes)
        files += next(filter(None, by_suffix), [])
    endings = tuple(end for each in formats for end in each.usual_suffixes)
    return files or [name for name in names if name.lower().endswith(endings)]


def _resolve_folder(storage: Storage, folder: str) -> str:
    found = listing.checkpoint_in(storage, folder)
    if found is not None:
        return found
    if _is_marked(storage, folder):
        return folder.removesuffix("/.") or "."
    names = sorted(storage.names_in(folder))
    files = _files_in(names)
    files = [name for name in files if name.lower().endswith(".json")] or files  # Lists of shards.
    if len(files) == 1:
        return pathnames.join(folder, files[0])
    if not files and (found := _latest_step(storage, folder, names)):
        return found
    holds = f"it holds {some_of(names)}" if names else "it is empty"
    several = "; name the file to read" if files else ""
    raise CheckpointNotFoundError(f"no checkpoint in the folder {folder or '.'}: {holds}{several}")
