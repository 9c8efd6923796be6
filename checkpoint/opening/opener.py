"""The one opener: from a path as people give it to an open checkpoint of any format."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from checkpoint.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UsageError,
    silenced,
    storage_errors,
    warn,
)
from checkpoint.formats import registry
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.bundle.table import is_table
from checkpoint.formats.common import diagnosis
from checkpoint.formats.format import Candidate
from checkpoint.formats.source import Source
from checkpoint.opening.paths import is_hidden_by_another_index, resolve, resolve_folder
from checkpoint.storage import (
    PathOrFile,
    Storage,
    path_or_file,
    pathnames,
    storage_for,
)
from checkpoint.storage.file_objects import FileObjectPath

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions


_RETRIES = 2
# These wait for the saves that no object stands for, whose files a reader would find stale.
BEFORE_OPENING: set[Callable[[], None]] = set()


class OpenPrefix(str):
    """A path that stays tied to the save that was opened through it. Its maker closes that."""

    source: Source


def open_source(
    path: PathOrFile, options: CheckpointOptions | None = None, preferred_shard: int | None = None
) -> Source:
    source = path.source if isinstance(path, OpenPrefix) else _find(path, options, preferred_shard)
    if options is None or options.saved_rank is None:
        return source
    from checkpoint.opening.rank_view import for_saved_rank  # Readers start faster without it.

    try:
        return for_saved_rank(source, options.saved_rank)
    except BaseException:
        if not isinstance(path, OpenPrefix):
            source.close()
        raise


def _find(
    path: PathOrFile, options: CheckpointOptions | None, preferred_shard: int | None
) -> Source:
    for wait in list(BEFORE_OPENING):
        wait()
    given = path_or_file(path)
    # The storage adds the query of a web address to each request.
    storage = storage_for(given, options).for_one_read()
    if isinstance(given, FileObjectPath):
        with storage_errors(f"read {given}"):
            return _open(Candidate(storage, str(given)))
    given = pathnames.split_query(given)[0]
    retries, may_be_prefix = _RETRIES, True
    with storage_errors(f"read {given}"):
        while True:
            resolved = resolve(storage, given, may_be_prefix)
            try:
                newer = _newer_file(storage, given) if resolved == given else None
                candidate = Candidate(storage, resolved, preferred_shard)
                candidate.may_be_prefix = may_be_prefix or not storage.is_file(resolved)
                return newer or _open(candidate)
            except CorruptCheckpointError:
                # Asking only now spares every other read the requests.
                if not (may_be_prefix and is_hidden_by_another_index(storage, resolved)):
                    raise
                given, may_be_prefix = resolved, False
            except FileNotFoundError:
                # A manager may have deleted the folder's latest save just after we found it.
                if not retries or resolved == given:
                    raise
                retries -= 1


@contextlib.contextmanager
def opened(
    path: PathOrFile, options: CheckpointOptions | None = None, preferred_shard: int | None = None
) -> Iterator[Source]:
    """Open a checkpoint for the length of a block. That of an `OpenPrefix` stays open after it."""
    source = open_source(path, options, preferred_shard)
    with contextlib.nullcontext() if isinstance(path, OpenPrefix) else source:
        yield source


def _open(candidate: Candidate) -> Source:
    found = registry.format_of_content(candidate)
    if not found and candidate.head:
        with contextlib.closing(candidate.storage.open(candidate.path, fetch_whole=0)) as file:
            diagnosis.refuse_if_unread(file, candidate.storage)
    # If the content is of no format, the one that the name suggests can best say what is wrong.
    if found := found or registry.format_of_name(candidate.path):
        return found.open(candidate)
    with contextlib.closing(candidate.storage.open(candidate.path)) as file:
        raise CorruptCheckpointError(diagnosis.not_a_table(file, "a checkpoint of a known format"))


def _file_at(storage: Storage, prefix: str) -> Source | None:
    """Open the checkpoint that is a file of this very name, if there is one."""
    file = Candidate(storage, prefix)
    file.may_be_prefix = False
    recognized = file.head and registry.format_of_content(file)
    return recognized.open(file) if recognized else None


def _newer_file(storage: Storage, prefix: str) -> Source | None:
    """`save` deletes the prefix that its file replaces, but may have been killed before that."""
    index, is_newer = prefix + INDEX_SUFFIX, False
    with contextlib.suppress(OSError):
        if storage.tuning.cheap_to_open and storage.is_file(index) and storage.is_file(prefix):
            is_newer = storage.modified(prefix) >= storage.modified(index)
    file = _file_at(storage, prefix) if is_newer else None
    if file and file.noted_graph is None and _is_prefix(storage, prefix):
        file.close()
        if storage.modified(prefix) == storage.modified(index):
            return None
        raise UsageError(
            f"{prefix} stands for the save {index}, but the file {prefix} is a newer checkpoint. "
            f"Rename or delete one of the two, or name {index} to read that"
        )
    return file


def remove_prefix(storage: Storage, path: str) -> None:
    """Call this after writing the file `path`, since a reader would find such a prefix first."""
    if _is_prefix(storage, path):
        from checkpoint.formats.bundle.commit import remove_bundle  # Readers start faster.

        remove_bundle(storage, path)


def _is_prefix(storage: Storage, path: str) -> bool:
    """Other programs have files that end in .index too."""
    with storage_errors(f"read {path}{INDEX_SUFFIX}"):
        if not storage.is_file(path + INDEX_SUFFIX):
            return False
        with contextlib.closing(storage.open(path + INDEX_SUFFIX, fetch_whole=0)) as file:
            return is_table(file)


def remove_our_file(storage: Storage, prefix: str) -> None:
    """Call this after writing `prefix`, so that a file of `save` is never read in its place."""
    is_ours = False
    with contextlib.suppress(CheckpointError, OSError), silenced():
        if file := _file_at(storage, prefix):
            with file:
                is_ours = file.noted_graph is not None
    with storage_errors(f"delete {prefix}"):
        if is_ours:
            storage.remove(prefix)


def warn_of_hidden_folder(storage: Storage, prefix: str) -> None:
    """Call this before writing `prefix`, which would then come before a folder of that name."""
    hidden = None
    with contextlib.suppress(OSError, CheckpointError), silenced():
        hidden = resolve_folder(storage, prefix) if storage.is_folder(prefix) else None
    if hidden:
        warn(
            f"{prefix} is a folder that holds {hidden}, which this save does not change. The save "
            "is written beside the folder, and reading that path will give it instead. To write "
            "into the folder, name a prefix inside it"
        )
