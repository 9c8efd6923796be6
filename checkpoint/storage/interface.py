"""The narrow interface that every storage backend offers. Failures are `OSError`s."""

from __future__ import annotations

import abc
import mmap
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import NamedTuple

import numpy as np

from checkpoint.errors import over_limit

# Tables and archives are read in many small pieces, so up to this size one request is cheaper.
FETCH_WHOLE = 1 << 22
_COPY_STEP = 1 << 23
Bytes = bytes | bytearray | memoryview


class DanglingLink(OSError):
    """A symbolic link's target is missing. It may only be unmounted, so this is not "not found"."""


class Cache:
    """One thread's access to a file's bytes in the page cache. This base class gives no access."""

    has_read_the_disk = False  # Whether the last `view` had to read from the disk.

    def view(self, offset: int, size: int) -> AbstractContextManager[memoryview | None]:
        """Yield a range of the file without copying it, or None if that is not possible."""
        return nullcontext()

    def is_unchanged(self) -> bool:
        """Tell whether the file is certain not to have been written to since this was created."""
        return False

    def lacks(self, offset: int, size: int) -> bool:
        """Tell whether a range is known to be missing from the page cache."""
        return False

    def close(self) -> None:
        pass


class ReadFile(abc.ABC):
    """One version of one file. It never returns bytes of a file that later replaces it."""

    path: str
    size: int
    # The same for all names of a file. It changes when the file is written to.
    version: Hashable = None

    @abc.abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes, or raise a `CheckpointError`. Safe on several threads."""

    @abc.abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Like `read`, filling `buffer`."""

    def cache(self) -> Cache:
        return Cache()

    def private_mapping(self) -> mmap.mmap | None:
        """Map the file, if it is on this machine. A write to the mapping stays in this process."""
        return None

    def drop_from_cache(self) -> None:  # noqa: B027
        """Evict the file from the page cache, so that the next read comes from the disk."""

    @abc.abstractmethod
    def replaced(self) -> bool:
        """Tell whether the path has stopped naming this file."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if what was read may have come from a later version of this file.

        A format without checksums calls this after reading, since nothing else would tell it.
        """

    @abc.abstractmethod
    def close(self) -> None: ...


def check_size(file: ReadFile, limit: int) -> None:
    if file.size > limit:
        raise over_limit("it", file.size, limit, "bytes").in_file(file.path)


class BytesFile(ReadFile):
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.size, self._data = path, len(data), data

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def replaced(self) -> bool:
        return False

    def close(self) -> None:
        pass


class WriteFile(abc.ABC):
    """A new file. As a context manager it is completed on success and dropped on failure."""

    # True if each write must begin where the last one ended. The first `reserve` should then cover
    # the whole file, because an upload chooses the size of its parts before it sends one.
    in_order = False

    def __init__(self) -> None:
        self._buffers = threading.local()

    @abc.abstractmethod
    def reserve(self, offset: int, size: int) -> None:
        """Announce bytes that are about to be written."""

    def reserve_about(self, size: int) -> None:  # noqa: B027
        """Announce roughly how large the file will be, if that cannot be known exactly."""

    @abc.abstractmethod
    def write(self, offset: int, *pieces: Bytes) -> None:
        """Write pieces one after the other."""

    def store(self, offset: int, pieces: Sequence[memoryview]) -> memoryview:
        """Write pieces that another thread may be changing, and return the bytes as written.

        The returned view stays valid until this thread's next call.
        """
        size = sum(map(len, pieces))
        buffer = getattr(self._buffers, "bytes", None)
        if buffer is None or buffer.size < size:
            buffer = self._buffers.bytes = np.empty(size, np.uint8)
        if pieces:
            np.concatenate([np.frombuffer(p, np.uint8) for p in pieces], out=buffer[:size])
        self.write(offset, buffer[:size].data)
        return buffer[:size].data

    @abc.abstractmethod
    def written(self, offset: int, size: int) -> None:
        """Announce that a range is complete and may start on its way to the disk."""

    @abc.abstractmethod
    def finish(self) -> None: ...

    @abc.abstractmethod
    def abandon(self) -> None: ...

    def __enter__(self) -> WriteFile:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.abandon()
        else:
            self.finish()


class DiscardingFile(WriteFile):
    """Keeps nothing, for a pass that only takes checksums."""

    def reserve(self, offset: int, size: int) -> None:
        pass

    def write(self, offset: int, *pieces: Bytes) -> None:
        pass

    def written(self, offset: int, size: int) -> None:
        pass

    def finish(self) -> None:
        pass

    def abandon(self) -> None:
        pass


class Tuning(NamedTuple):
    """The read sizes and thread count that suit a storage. Sizes are in bytes."""

    read_gap: int  # Reads at most this far apart are cheaper as one,
    batch_size: int  # up to this size in all,
    small_read: int  # if each is no larger than this.
    read_step: int  # A large tensor is read and checksummed in steps of this size,
    scratch_size: int  # or of this size if it must pass through scratch memory.
    cheap_to_open: bool  # False if opening a file costs a request.
    threads: int | None = None  # How many threads keep the storage busy, if not one for each core.


class Storage(abc.ABC):
    tuning: Tuning
    # False for a web server, where every folder looks empty and `is_folder` is always false.
    lists_folders = True
    # True if a `put` that raised may still take effect later, as after a timeout.
    puts_can_arrive_late = False
    can_share = True  # False if `share` is known never to succeed.
    packed_size: int | None = None  # If its files are an archive's members, the size of that.

    @abc.abstractmethod
    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        """Open a file. Without `hold` it keeps no descriptor, and reads fail once it is replaced.

        Where each read costs a request, a file of up to `fetch_whole` bytes is fetched in one.
        """

    @abc.abstractmethod
    def create(self, path: str) -> WriteFile:
        """Begin a file under a name that no reader uses yet."""

    @abc.abstractmethod
    def put(self, path: str, scratch: str) -> AbstractContextManager[WriteFile]:
        """Yield a file that replaces `path` as a whole when the block ends.

        `scratch` comes from `scratch_folder(path)`.
        """

    @abc.abstractmethod
    def scratch_folder(
        self, target: str, tidy: Callable[[str], None]
    ) -> AbstractContextManager[str]:
        """Yield an empty, private folder on this machine for work on `target`.

        If the folder of a writer that died is found, `tidy` is called with that writer's target.
        """

    @abc.abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """List a folder; a missing one is empty."""

    def sizes_in(self, folder: str) -> dict[str, int]:
        """Return the size of each file in a folder, if this storage lists folders."""
        return {}

    @abc.abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abc.abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abc.abstractmethod
    def modified(self, path: str) -> float: ...

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file if it is there."""

    @abc.abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Give a file that will never change a second name, as cheaply as possible."""

    @abc.abstractmethod
    def share(self, source: str, target: str) -> bool:
        """Like `copy`, but return False instead if the bytes would pass through this machine."""

    @abc.abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abc.abstractmethod
    def sync_folder(self, folder: str) -> None:
        """Make the names in a folder survive a power cut."""

    @abc.abstractmethod
    def lock(self, folder: str) -> AbstractContextManager[object]:
        """Keep other writers' commits out of a folder. The lock is reentrant within one call."""

    @abc.abstractmethod
    def same_place(self, first: str, second: str) -> bool:
        """Tell whether two paths are spellings of one name."""

    def for_one_read(self) -> Storage:
        """Return a storage that shows one version of all its files, where it keeps versions."""
        return self

    def real_path(self, path: str) -> str:
        """Return the path with symbolic links resolved, if this storage has them."""
        return path

    def can_reach(self, folder: str) -> bool:
        """Tell whether this process can create files in a folder that another process has made."""
        return True

    def check_replaceable(self, path: str) -> None:  # noqa: B027
        """Raise if a `put` of `path` could destroy something that it cannot bring back."""

    def confirm_absence(self, folder: str) -> None:  # noqa: B027
        """Raise if files that seemed absent may exist, because the server denied access."""

    def holds_the_same_files(self, other: Storage) -> bool:
        return type(other) is type(self)

    def remove_folder_if_empty(self, folder: str) -> None:  # noqa: B027
        pass

    def read_bytes(self, path: str, limit: int) -> bytes:
        file = self.open(path)
        try:
            check_size(file, limit)
            return file.read(0, file.size)
        finally:
            file.close()

    def version_of(self, path: str) -> Hashable:
        """Return a file's `version`, or None if there is no such file."""
        with suppress(FileNotFoundError), closing(self.open(path, fetch_whole=0)) as file:
            return file.version
        return None

    def write_copy(self, path: str, source: ReadFile) -> None:
        """Create a file with the bytes of one that may be in any storage."""
        with self.create(path) as file:
            file.reserve(0, source.size)
            for offset in range(0, source.size, _COPY_STEP):
                data = source.read(offset, min(_COPY_STEP, source.size - offset))
                file.write(offset, data)
                file.written(offset, len(data))
            source.check_unchanged()

    def write_bytes(self, path: str, data: Bytes) -> None:
        with self.create(path) as file:
            file.reserve(0, len(data))
            file.write(0, data)


class RenamingStorage(Storage):
    """A storage that can move a file out of a scratch folder in one atomic step."""

    @abc.abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    def make_way(self, path: str) -> None:
        """Prepare for a rename over a file that no save needs, but that a reader may have open."""

    @abc.abstractmethod
    def copy_mode(self, model: str, path: str) -> None:
        """Give `path` the permissions of `model`, if that exists and `path` has no hard links."""

    @abc.abstractmethod
    def sync_file(self, path: str) -> None:
        """Make the content of a file survive a power cut."""
