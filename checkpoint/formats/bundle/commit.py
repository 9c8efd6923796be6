"""The one way in which files become a checkpoint. docs/guarantees.md explains the protocol.

Invariant: a file that the live index names is never changed or replaced. The index names its
data files through its shard count, so replacing the index alone switches to other files.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator

from checkpoint.errors import CorruptCheckpointError, UsageError, storage_errors
from checkpoint.formats.bundle.index import (
    DATA_SUFFIX,
    INDEX_SUFFIX,
    data_path,
    open_index,
    read_header,
)
from checkpoint.storage import Storage, WriteFile, pathnames
from checkpoint.storage.interface import RenamingStorage
from checkpoint.support.cleanup import guarded_context

# A context manager around the writing of a save's files, entered on the thread that writes them. It
# is where a state file gets updated.
Bookkeeping = Callable[[], contextlib.AbstractContextManager[object]]


class BundleCommit(abc.ABC):
    """A bundle that is being written. Write the files at `data_paths`, then `publish` them."""

    data_paths: list[str]

    @abc.abstractmethod
    def adopt(self, shard: int, existing: str) -> None:
        """Use a data file of another bundle, which stays where it is."""

    @abc.abstractmethod
    def publish(self, index_for: Callable[[int], bytes]) -> None:
        """Make the files live. `index_for` gives the index for a shard count."""


class _ByPutting(BundleCommit):
    """The commit for object stores: upload data under unused names, then put the index."""

    # Stays true if a put of the index raises, since it may yet arrive and then needs its data.
    in_doubt = False

    def __init__(self, storage: Storage, prefix: str, shard_count: int, scratch: str) -> None:
        storage.check_replaceable(prefix + INDEX_SUFFIX)
        self._storage = storage
        self._scratch = scratch
        self._prefix = prefix
        self.replaced_count = _live_shard_count(storage, prefix)
        self._count = shard_count + (self.replaced_count == shard_count)
        self.data_paths = [data_path(prefix, shard, self._count) for shard in range(shard_count)]

    def adopt(self, shard: int, existing: str) -> None:
        self._storage.copy(existing, self.data_paths[shard])

    def publish(self, index_for: Callable[[int], bytes]) -> None:
        storage, prefix, count = self._storage, self._prefix, len(self.data_paths)
        index = index_for(count)
        if self._count != count:
            # Switch through a bridge index with one more shard, unless the new index equals the
            # live one. Then the data is the same too, and a bridge would do harm: a delayed
            # duplicate of a put is harmless only if the index has changed since it was sent.
            if not _holds(storage, prefix + INDEX_SUFFIX, index):
                storage.write_bytes(data_path(prefix, count, self._count), b"")
                self._put_index(index_for(self._count))
            for shard, path in enumerate(self.data_paths):
                storage.copy(path, data_path(prefix, shard, count))
        self._put_index(index)

    def _put_index(self, index: bytes) -> None:
        self.in_doubt = True
        with self._storage.put(self._prefix + INDEX_SUFFIX, self._scratch) as file:
            file.reserve(0, len(index))
            file.write(0, index)
        self.in_doubt = False


class _ByRenaming(BundleCommit):
    """The commit for file systems: rename staged data into place, and the index last."""

    def __init__(self, storage: RenamingStorage, prefix: str, shard_count: int, staging: str):
        self._storage = storage
        self._prefix = prefix
        self._staging = staging
        self.data_paths = [self._staged(f"data-{shard}") for shard in range(shard_count)]

    def adopt(self, shard: int, existing: str) -> None:
        self._storage.copy(existing, self.data_paths[shard])
        self._storage.sync_file(self.data_paths[shard])

    def publish(self, index_for: Callable[[int], bytes]) -> None:
        storage, count = self._storage, len(self.data_paths)
        storage.write_bytes(self._staged("index"), index_for(count))
        with storage.lock(pathnames.dirname(self._prefix)):
            replaced_count = _live_shard_count(storage, self._prefix)
            try:
                if replaced_count == count:
                    # The live save has the file names that ours needs. So commit ours first with
                    # one more shard, an empty one, which gives its files other names.
                    bridge = [self._staged(f"bridge-{shard}") for shard in range(count + 1)]
                    self._keep_modes(self.data_paths)
                    for source, target in zip(self.data_paths, bridge, strict=False):
                        storage.copy(source, target)
                    storage.write_bytes(bridge[-1], b"")
                    storage.write_bytes(self._staged("bridge-index"), index_for(count + 1))
                    self._switch(bridge, self._staged("bridge-index"))
                self._switch(self.data_paths, self._staged("index"))
            except BaseException:
                with contextlib.suppress(OSError):
                    # Sync the live index, whichever it is, before deleting the other one's data.
                    storage.sync_folder(pathnames.dirname(self._prefix))
                    remove_unnamed_data(storage, self._prefix)
                raise
            # Finding old data takes a listing, which is slow among many saves, so skip it if no
            # save was replaced.
            with contextlib.suppress(OSError):  # The save has succeeded; the next one tries again.
                if replaced_count is not None:
                    remove_unnamed_data(storage, self._prefix)

    def _switch(self, data: list[str], index: str) -> None:
        folder = pathnames.dirname(self._prefix)
        self._storage.copy_mode(self._prefix + INDEX_SUFFIX, index)
        self._keep_modes(data)
        for shard, path in enumerate(data):
            self._storage.make_way(target := data_path(self._prefix, shard, len(data)))
            self._storage.rename(path, target)
        self._storage.sync_folder(folder)
        self._storage.rename(index, self._prefix + INDEX_SUFFIX)
        self._storage.sync_folder(folder)

    def _keep_modes(self, data: list[str]) -> None:
        for shard, path in enumerate(data):
            self._storage.copy_mode(self._prefix + INDEX_SUFFIX, path)
            self._storage.copy_mode(data_path(self._prefix, shard, len(data)), path)

    def _staged(self, name: str) -> str:
        return pathnames.join(self._staging, name)


@guarded_context
def committing_bundle(storage: Storage, prefix: str, shard_count: int) -> Iterator[BundleCommit]:
    with scratch_folder(storage, prefix) as staging:
        if isinstance(storage, RenamingStorage):
            yield _ByRenaming(storage, prefix, shard_count, staging)
            return
        with storage.lock(prefix):  # Two uploads to one prefix would use the same names.
            commit, may_leave_data = _ByPutting(storage, prefix, shard_count, staging), True
            try:
                yield commit
                may_leave_data = commit.replaced_count is not None
            finally:
                with contextlib.suppress(OSError):  # The next save of this prefix tries again.
                    if may_leave_data and not commit.in_doubt:
                        remove_unnamed_data(storage, prefix)


@guarded_context
def committing_file(storage: Storage, path: str) -> Iterator[WriteFile]:
    """Yield a new file that replaces `path` as a whole when the block ends."""
    with scratch_folder(storage, path) as scratch, storage.put(path, scratch) as file:
        yield file


@guarded_context
def committing_checkpoint_file(storage: Storage, path: str) -> Iterator[WriteFile]:
    """Like `committing_file`, for a file that could not be made again if it were lost."""
    with scratch_folder(storage, path) as scratch:
        storage.check_replaceable(path)
        with storage.put(path, scratch) as file:
            yield file


@guarded_context
def scratch_folder(storage: Storage, target: str) -> Iterator[str]:
    """Yield a private folder for work on `target`. If we are killed, the next save removes it."""
    if pathnames.basename(target) in ("", ".", ".."):
        raise UsageError(f"{target}: expected a file prefix such as run/ckpt, found a folder")
    tidy = functools.partial(_tidy_after_dead_writer, storage)
    try:
        with storage_errors(f"write {target}"), storage.scratch_folder(target, tidy) as scratch:
            yield scratch
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"Writing {target} was interrupted; it is as it was, or wholly new.")
        raise


def remove_bundle(storage: Storage, prefix: str) -> None:
    """Delete a bundle, index first, so that what is left at any moment is whole or invisible."""
    folder = pathnames.dirname(prefix)
    with storage_errors(f"delete {prefix}"):
        if not storage.is_folder(folder):
            return
        with storage.lock(folder):
            if storage.is_file(prefix + INDEX_SUFFIX):
                storage.remove(prefix + INDEX_SUFFIX)
                storage.sync_folder(folder)
            remove_unnamed_data(storage, prefix)


def remove_unnamed_data(storage: Storage, prefix: str) -> None:
    """Delete the data files of `prefix` that its index does not name. The caller holds the lock."""
    folder, name = pathnames.split(prefix)
    live = _live_shard_count(storage, prefix)
    if live is None and storage.is_file(prefix + INDEX_SUFFIX):
        return  # A damaged index may yet be repaired.
    for other in storage.names_in(folder):
        match = other.startswith(name) and DATA_SUFFIX.match(other, len(name))
        if match and int(match[2]) != live:
            storage.remove(pathnames.join(folder, other))


def _tidy_after_dead_writer(storage: Storage, prefix: str) -> None:
    # The writer may have died between its last rename and the sync.
    storage.sync_folder(pathnames.dirname(prefix))
    remove_unnamed_data(storage, prefix)


def _holds(storage: Storage, path: str, data: bytes) -> bool:
    with contextlib.closing(storage.open(path)) as file:
        return file.size == len(data) and file.read(0, file.size) == data


def _live_shard_count(storage: Storage, prefix: str) -> int | None:
    try:
        with contextlib.closing(open_index(storage, prefix)) as file:
            return read_header(file).num_shards
    except (FileNotFoundError, CorruptCheckpointError):
        return None
