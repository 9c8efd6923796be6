"""Object stores and web servers, through fsspec."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from checkpoint.errors import UsageError, storage_errors
from checkpoint.storage.interface import (
    FETCH_WHOLE,
    Bytes,
    ReadFile,
    Storage,
    Tuning,
    WriteFile,
    check_size,
)
from checkpoint.storage.pathnames import WEB_SCHEMES, is_url, scheme_of

_PART_SIZE = 1 << 24
_MAX_PARTS = 9000  # S3 allows 10,000 to an upload.
_VERSION_FIELDS = ("ETag", "etag", "generation", "size", "mtime", "created")
_NOT_THERE = (403, 404, 410)  # A public bucket that may not be listed answers 403.
_lock = threading.RLock()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each client library has errors of its own."""
    try:
        yield
    except OSError as error:
        # A missing folder means a first run, but no save will create a missing bucket.
        if "NoSuchBucket" in str(error.__cause__):
            raise OSError("the bucket does not exist") from error
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class RemoteReadFile(ReadFile):
    """A store cannot hold a version for us. Bytes of another one fail the index's checksums."""

    def __init__(self, storage: RemoteStorage, path: str, fetch_whole: int) -> None:
        self.path = path
        self._fetch_whole = fetch_whole
        self._storage = storage
        info = storage.info(path)
        if info["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "no such file")
        if info["size"] is None:
            raise OSError("the server does not tell the file's size")
        self.size, self._version = info["size"], list(map(info.get, _VERSION_FIELDS))
        self._whole: bytes | None = None

    def read(self, offset: int, size: int) -> bytes:
        with storage_errors(f"read {self.path}"), _as_os_errors():
            data = self._fetch(offset, size) if size else b""
            if len(data) != size:
                raise OSError(errno.ESTALE, "it was replaced, or the server ignores byte ranges")
        return data

    def _fetch(self, offset: int, size: int) -> bytes:
        fs = self._storage.fs
        if self.size > self._fetch_whole:
            return bytes(fs.cat_file(self.path, start=offset, end=offset + size))
        if self._whole is None:
            self._whole = fs.cat_file(self.path)
        return self._whole[offset : offset + size] if len(self._whole) == self.size else b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def replaced(self) -> bool:
        try:
            return list(map(self._storage.info(self.path).get, _VERSION_FIELDS)) != self._version
        except FileNotFoundError:
            return True

    def check_unchanged(self) -> None:
        with storage_errors(f"read {self.path}"):
            if self.replaced():
                raise OSError("it was replaced while it was being read")

    def close(self) -> None:
        self._whole = None


class RemoteWriteFile(WriteFile):
    """A multipart upload, which holds one part in memory and appears only once it is complete."""

    in_order = True

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path
        self._part_size = _PART_SIZE
        self._file: Any = None

    def reserve(self, offset: int, size: int) -> None:
        self._part_size = max(self._part_size, (offset + size) // _MAX_PARTS >> 20 << 20)

    def write(self, offset: int, *pieces: Bytes) -> None:
        with _as_os_errors():
            if self._file is None:
                self._file = self._fs.open(self._path, "wb", self._part_size)
            assert offset == self._file.tell()
            for piece in (memoryview(each) for each in pieces):
                for start in range(0, len(piece), 1 << 22):
                    self._file.write(piece[start : start + (1 << 22)])

    def written(self, offset: int, size: int) -> None:
        pass

    def finish(self) -> None:
        try:
            self.write(self._file.tell() if self._file else 0)
            with _as_os_errors():
                self._file.close()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        if self._file is not None:
            with contextlib.suppress(Exception):
                self._file.discard()
            with contextlib.suppress(AttributeError):
                # An fsspec file that counts as open uploads its buffer when it is collected.
                self._file.closed = True


class RemoteStorage(Storage):
    tuning = Tuning(
        read_gap=1 << 20,
        batch_size=1 << 23,
        small_read=1 << 21,
        read_step=1 << 23,
        scratch_size=1 << 23,
        cheap_to_open=False,
        threads=8,
    )
    puts_can_arrive_late = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._scheme = scheme_of(url)
        self.lists_folders = not self._is_web()
        try:
            import fsspec

            # A cached listing would hide another process's saves.
            self.fs = fsspec.filesystem(self._scheme, **{**options, "use_listings_cache": False})
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(
                f"{url}: URLs need fsspec and its package for the scheme, such as s3fs: {error}"
            ) from None

    def info(self, path: str) -> dict[str, Any]:
        with _as_os_errors():
            try:
                return dict(self.fs.info(path))
            except FileNotFoundError as error:
                # For a web server fsspec says this whatever went wrong, a refused connection too.
                cause = error.__cause__
                if self._is_web() and cause and getattr(cause, "status", 0) not in _NOT_THERE:
                    raise OSError(f"{type(cause).__name__}: {cause}") from cause
                raise

    def _kind(self, path: str) -> str | None:
        try:  # fsspec's own isfile takes any failure, such as bad credentials, for "no".
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        return RemoteReadFile(self, path, fetch_whole)

    def read_bytes(self, path: str, limit: int) -> bytes:
        check_size(self.open(path), limit)
        with _as_os_errors():  # One request gives one version, whatever its size is by now.
            return bytes(self.fs.cat_file(path))

    def create(self, path: str) -> WriteFile:
        self.make_folder(posixpath.dirname(path))
        return RemoteWriteFile(self.fs, path)

    def put(self, path: str, scratch: str) -> WriteFile:
        return self.create(path)  # An upload appears only once it is whole.

    def scratch_folder(
        self, target: str, tidy: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[str]:
        return tempfile.TemporaryDirectory()

    def names_in(self, folder: str) -> list[str]:
        if self._is_web():
            return []
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            return [
                path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(folder, detail=False)
            ]
        return []

    def is_file(self, path: str) -> bool:
        return self._kind(path) == "file"

    def is_folder(self, path: str) -> bool:
        return self.lists_folders and self._kind(path) == "directory"

    def _is_web(self) -> bool:
        return self._scheme in WEB_SCHEMES

    def modified(self, path: str) -> float:
        with _as_os_errors():
            return float(self.fs.modified(path).timestamp())

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            self.fs.rm_file(path)  # Not rm, which takes brackets for a pattern.

    def copy(self, source: str, target: str) -> None:
        with _as_os_errors():
            (self.fs.cp_file if is_url(source) else self.fs.put_file)(source, target)

    def make_folder(self, folder: str) -> None:
        if self._is_web():
            raise PermissionError(errno.EROFS, "a web address can only be read")

    def sync_folder(self, folder: str) -> None:
        pass

    def lock(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return _lock  # Stores have no locks, so this orders only our own threads.

    def same_place(self, first: str, second: str) -> bool:
        import fsspec

        names = {posixpath.normpath(fsspec.core.strip_protocol(path)) for path in (first, second)}
        return len(names) == 1
