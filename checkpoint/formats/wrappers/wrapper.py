"""`Wrapper`: a zip, tar or gzip file as a read-only storage, which any reader can open."""

from __future__ import annotations

import contextlib
import errno
import gzip
import io
import os
import posixpath
import threading
from collections.abc import Callable, Collection
from typing import Any, NoReturn, Self, cast

from checkpoint.errors import CorruptCheckpointError, UsageError, over_limit
from checkpoint.formats import registry
from checkpoint.formats.common import diagnosis
from checkpoint.formats.common.archive import Archive
from checkpoint.formats.common.streams import Window, blaming, stream_of
from checkpoint.formats.common.tar_directory import tar_members
from checkpoint.formats.format import Candidate
from checkpoint.formats.source import Source
from checkpoint.formats.wrappers.inflation import Allowance, Inflated
from checkpoint.storage import LocalStorage, ReadFile, Storage, pathnames
from checkpoint.storage.interface import FETCH_WHOLE

MAX_NESTING = 4


class Wrapper(Storage):
    """The member `a/b` of the file `path` is at `path/a/b`. Nothing else is in this storage.

    A member's name is only ever a key in our table. One that is stored plainly is read in place,
    and a compressed one is inflated when it is first opened. The wrapper lets go of its files once
    it and all the members that were opened have been closed.
    """

    def __init__(self, file: ReadFile, storage: Storage) -> None:
        """It takes `file` over, which is one of `storage`."""
        self.path, self.tuning, self._file = file.path, storage.tuning, file
        self._root = ""  # The member or folder that is at the wrapper's own path.
        self._opened: dict[str, ReadFile] = {}
        self._users, self._lock = 1, threading.RLock()
        outer = storage if isinstance(storage, Wrapper) else None
        self.allowance: Allowance = outer.allowance if outer else Allowance(file)
        self.packed_size = storage.packed_size or file.size
        self.depth: int = outer.depth + 1 if outer else 1
        try:
            if self.depth > MAX_NESTING:
                raise over_limit("it", None, MAX_NESTING, "nested archives").in_file(self.path)
            self._list(storage)
        except BaseException:
            file.close()
            raise

    def _list(self, storage: Storage) -> None:
        head = self._file.read(0, min(self._file.size, 4))
        self.names: Collection[str]
        self._unpack: Callable[[str], ReadFile]
        if head.startswith(diagnosis.GZIP):
            self._stream = stream_of(self._file, storage)
            self.names, self._unpack, self.tuning = [""], self._of_gzip, LocalStorage.tuning
        elif head == diagnosis.ZIP:
            self.archive = Archive(self._file, storage)
            self.names, self._unpack = self.archive.members, self._of_zip
        else:
            self.names = self._tar = tar_members(self._file, storage)
            self._unpack = self._of_tar

    def _of_gzip(self, _: str) -> ReadFile:
        with gzip.GzipFile(fileobj=self._stream) as stream:
            return Inflated(stream, self._file, self.allowance)

    def _of_zip(self, name: str) -> ReadFile:
        with blaming(self.path, f"{name!r:.200}"):
            block = self.archive.block(name)
            if block.is_stored_plainly:
                return Window(self._file, block.offset, block.size)
            self.allowance.check(block.size)
            with self.archive.zip.open(name) as stream:
                return Inflated(cast("io.BufferedIOBase", stream), self._file, self.allowance)

    def _of_tar(self, name: str) -> ReadFile:
        offset, size, is_plain = self._tar[name]
        if not is_plain:
            raise UsageError(
                f"{self.path}: expected {name!r:.200} to be a plain file, found a link or a "
                "special file. Links are not followed; pack the file itself"
            )
        return Window(self._file, offset, size)

    def member(self, name: str) -> ReadFile:
        """Open a member that another one names, so that its absence is damage."""
        if name not in self.names:
            raise CorruptCheckpointError(f"{self.path} is damaged: it lacks {name!r:.200}")
        return self._open(name, f"{self.path}/{name}")

    def hold(self) -> ReadFile:
        """Return the wrapper's own file, which stays open until that is closed."""
        with self._lock:
            self._users += 1
        return _Member(self._file, self.path, self._release)

    def source_of(self, root: str) -> Source:
        """Open one member, or a folder of them, as the checkpoint at the wrapper's own path."""
        self._root = root
        candidate = Candidate(self, self.path)
        if found := registry.format_of_content(candidate):
            return found.open(candidate)
        if not self.is_file(self.path):
            raise diagnosis.unread(self.path, f"an archive whose {root!r} is of an unknown format")
        with contextlib.closing(self.open(self.path)) as file:
            diagnosis.refuse_if_unread(file, self)
            # Only a gzip file has no names, and its checksum has shown by now that it is whole.
            if not root and not diagnosis.identify(file):
                raise diagnosis.unread(self.path, "a gzip file of something that is no checkpoint")
            raise CorruptCheckpointError(
                diagnosis.not_a_table(file, "a checkpoint of a known format")
            )

    def _name(self, path: str) -> str | None:
        if path == self.path:
            return self._root
        if not path.startswith(folder := pathnames.join(self.path, "")):
            return None
        return posixpath.join(self._root, path.removeprefix(folder).replace(os.sep, "/"))

    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        if (name := self._name(path)) is None or name not in self.names:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self._open(name, path)

    def _open(self, name: str, path: str) -> ReadFile:
        with self._lock:
            if name not in self._opened:
                self._opened[name] = self._unpack(name)
            self._users += 1
        return _Member(self._opened[name], path, self._release)

    def is_file(self, path: str) -> bool:
        return self._name(path) in self.names

    def is_folder(self, path: str) -> bool:
        return bool(self.names_in(path))

    def names_in(self, folder: str) -> list[str]:
        if (name := self._name(folder)) is None:
            return []
        start = posixpath.join(name, "")
        inside = (each.removeprefix(start) for each in self.names if each.startswith(start))
        return sorted({each.partition("/")[0] for each in inside} - {"", ".", ".."})

    def same_place(self, first: str, second: str) -> bool:
        return first == second

    def holds_the_same_files(self, other: Storage) -> bool:
        return other is self

    def _release(self, is_forced: bool = False) -> None:
        with self._lock:
            self._users -= 1
            if is_forced or not self._users:
                for file in *self._opened.values(), self._file:
                    file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._release(is_forced=bool(failure))

    def _read_only(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"{self.path}: the members of an archive can only be read")

    create = put = scratch_folder = modified = remove = copy = share = _read_only
    make_folder = sync_folder = lock = _read_only


class _Member(Window):
    def __init__(self, file: ReadFile, path: str, release: Callable[[], None]) -> None:
        super().__init__(file, 0, file.size)
        self.path, self._releases = path, [release]

    def close(self) -> None:
        while self._releases:  # A reader may close it twice.
            self._releases.pop()()
