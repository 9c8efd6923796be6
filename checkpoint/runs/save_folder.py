"""A trainer's checkpoint: a folder under the name that the trainer chose, with one save in it.

Trainers look for that name, and link, list and remove it, which a bare prefix would not allow.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from checkpoint.errors import storage_errors
from checkpoint.formats.bundle.commit import remove_bundle, scratch_folder
from checkpoint.formats.bundle.index import INDEX_SUFFIX, TRAINERS_PREFIX
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg, Storage, absolute, path_text, pathnames, storage_for
from checkpoint.storage.interface import RenamingStorage
from checkpoint.support.cleanup import guarded

NAMED_SUFFIX = ".ckpt"  # The ending of the folders that a trainer names freely.
_MARK = "unfinished"  # An empty file. It tells a save that was begun from one that lost its index.


class SaveFolder:
    def __init__(self, storage: Storage, path: str) -> None:
        self.storage, self.path = storage, absolute(path).rstrip("/")
        self.prefix = pathnames.join(self.path, TRAINERS_PREFIX)
        self.parent, self.name = pathnames.split(self.path)
        self._mark = pathnames.join(self.path, _MARK)

    @classmethod
    def at(cls, path: PathArg, options: CheckpointOptions | None) -> SaveFolder:
        return cls(storage_for(text := absolute(path_text(path)), options), text)

    def sibling(self, name: str) -> SaveFolder:
        return SaveFolder(self.storage, pathnames.join(self.parent, name))

    def _has(self, path: str) -> bool:
        with storage_errors(f"read {self.path}"):
            return not self.is_link(dangling=True) and self.storage.is_file(path)

    def is_link(self, dangling: bool = False) -> bool:
        return os.path.islink(self.path) and not (dangling and os.path.exists(self.path))

    def is_committed(self) -> bool:
        return self._has(self.prefix + INDEX_SUFFIX)

    def is_unfinished(self) -> bool:
        return self._has(self._mark) and not self.is_committed()

    def is_something_else(self) -> bool:
        """Tell whether the name is that of a link or a file, such as the trainer's own."""
        return self.is_link() or self._has(self.path)

    def begin(self) -> None:
        """Make the folder appear now, for a save that will be committed in it later."""
        if not (self.is_committed() or self._has(self._mark)):
            with storage_errors(f"write {self.path}"):
                if isinstance(self.storage, RenamingStorage) and not os.path.lexists(self.path):
                    self.create(lambda at: self._write_mark(pathnames.dirname(at)))
                else:
                    self._write_mark(self.path)

    def _write_mark(self, folder: str) -> None:
        self.storage.make_folder(folder)
        self.storage.write_bytes(pathnames.join(folder, _MARK), b"")

    def finish(self) -> None:
        with storage_errors(f"write {self.path}"):
            self.storage.remove(self._mark)

    @guarded
    def create(self, write: Callable[[str], object]) -> None:
        """Have `write` commit a save at the prefix it is given. A new folder appears only whole."""
        storage, is_taken = self.storage, self.is_something_else()
        if not isinstance(storage, RenamingStorage):
            self.begin()
        if not isinstance(storage, RenamingStorage) or (os.path.isdir(self.path) and not is_taken):
            write(self.prefix)
            if is_taken:
                with storage_errors(f"delete {self.path}"):
                    storage.remove(self.path)
            return self.finish()
        with scratch_folder(storage, self.path) as scratch:
            write(pathnames.join(new := pathnames.join(scratch, "folder"), TRAINERS_PREFIX))
            # A folder cannot take a file's place in one step. Meanwhile the file has a name that
            # the trainer's search for the last checkpoint still finds.
            aside = "-replaced".join(os.path.splitext(self.path))
            if is_taken:
                storage.rename(self.path, aside)
            storage.rename(new, self.path)
            storage.sync_folder(self.parent)
            if is_taken:
                storage.remove(aside)

    @guarded
    def remove(self) -> None:
        """Remove whatever has this name. It is whole until it is gone."""
        storage = self.storage
        if isinstance(storage, RenamingStorage):
            if os.path.lexists(self.path):
                with scratch_folder(storage, self.path) as scratch:
                    storage.rename(self.path, pathnames.join(scratch, "removed"))
            return
        remove_bundle(storage, self.prefix)
        with storage_errors(f"delete {self.path}"):
            storage.remove(self.path if storage.is_file(self.path) else self._mark)

    @guarded
    def remove_if_abandoned(self) -> None:
        """Remove an unfinished folder, unless its writer is still at work."""
        if self.is_link() or not self.is_unfinished() or pathnames.is_url(self.path):
            return
        with scratch_folder(self.storage, self.prefix):
            pass  # Making one clears away what dead writers left.
        with storage_errors(f"read {self.path}"):
            is_empty = self.storage.names_in(self.path) == [_MARK]
        if is_empty:
            self.remove()
