"""A trainer's checkpoint, under the name that the trainer chose, which appears whole or not at all.

It is the trainer's own file or folder. For incremental saves it is a folder with one prefix in it,
because trainers link, list and remove that name, which a bare prefix would not allow.
"""

from __future__ import annotations

import contextlib
import os

from checkpoint.errors import storage_errors
from checkpoint.formats.bundle.commit import remove_bundle, scratch_folder
from checkpoint.formats.bundle.index import INDEX_SUFFIX, TRAINERS_PREFIX
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg, Storage, absolute, path_text, pathnames, storage_for, system
from checkpoint.storage.interface import RenamingStorage
from checkpoint.support.cleanup import guarded, outlasting

NAMED_SUFFIX = ".ckpt"  # The ending of the checkpoints that a trainer names freely.
TRAINERS_STATE_FILE = "trainer_state.json"  # The last file that it writes into a step's folder.
# An empty file. Where a folder cannot be staged, it tells a save that was begun from one that lost
# its index. Earlier releases marked local folders too.
_MARK = "unfinished"
_ASIDE = "-replaced"
_OF_THE_PREFIX = (TRAINERS_PREFIX + INDEX_SUFFIX, TRAINERS_PREFIX + ".data-")


def is_of_the_prefix(name: str) -> bool:
    """Tell whether an entry of a folder is one that an incremental save makes."""
    return name == _MARK or name.startswith(_OF_THE_PREFIX)


class SaveFolder:
    def __init__(self, storage: Storage, path: str) -> None:
        self.storage, self.path = storage, absolute(path).rstrip("/" + os.sep)
        self.prefix = pathnames.join(self.path, TRAINERS_PREFIX)
        self.parent, self.name = pathnames.split(self.path)
        self.mark = pathnames.join(self.path, _MARK)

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

    def is_incremental(self) -> bool:
        """Tell whether it is a folder with a committed prefix, and not the trainer's own files."""
        return self._has(self.prefix + INDEX_SUFFIX)

    def is_unfinished(self) -> bool:
        return self._has(self.mark) and not self.is_incremental()

    def is_folder(self) -> bool:
        with storage_errors(f"read {self.path}"):
            return not self.is_link() and self.storage.is_folder(self.path)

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
            storage.remove(self.path if storage.is_file(self.path) else self.mark)


class Staged:
    """A file or folder that takes the place of a checkpoint once it has been written at `path`.

    Another thread may commit it. Whoever fails to must call `close`.
    """

    def __init__(self, target: SaveFolder, name: str = "new", beside: str | None = None) -> None:
        """`name` is that of the staged entry, and `beside` the folder in which it is hidden."""
        self.target, storage = target, target.storage
        self._held = contextlib.ExitStack()
        if isinstance(storage, RenamingStorage):
            place = pathnames.join(beside or target.parent, target.name)
            if beside:
                self._held.callback(storage.remove_folder_if_empty, beside)
            scratch = outlasting(
                lambda: self._held.enter_context(scratch_folder(storage, place)), lambda: True
            )
            self.path = pathnames.join(scratch, name)
        else:  # A store has no folders, so there the index is what commits.
            self.path = target.path
            with storage_errors(f"write {target.path}"):
                if not target.is_incremental():
                    storage.make_folder(target.path)
                    storage.write_bytes(target.mark, b"")
        self.prefix = pathnames.join(self.path, TRAINERS_PREFIX)

    @guarded
    def commit(self) -> None:
        storage, target = self.target.storage, self.target
        with self._held, storage_errors(f"write {target.path}"):
            if not isinstance(storage, RenamingStorage):
                if storage.is_file(target.path):
                    storage.remove(target.path)
                return storage.remove(target.mark)
            for folder, _, names in os.walk(self.path):  # The trainer syncs nothing itself.
                for name in names:
                    storage.sync_file(pathnames.join(folder, name))
                storage.sync_folder(folder)
            with storage.lock(target.parent):
                self._switch(storage)

    def _switch(self, storage: RenamingStorage) -> None:
        """What had the name ends up in the scratch folder, and is removed with that."""
        target = self.target
        is_free = not os.path.lexists(target.path)
        # Without an exchange, the old one has a name meanwhile that a trainer's search still finds.
        aside = SaveFolder(storage, _ASIDE.join(os.path.splitext(target.path)))
        if is_free:
            storage.rename(self.path, target.path)
        elif not system.exchange(self.path, target.path):
            aside.remove()
            storage.rename(target.path, aside.path)
            storage.rename(self.path, target.path)
        storage.sync_folder(target.parent)
        aside.remove()

    def close(self) -> None:
        self._held.close()
