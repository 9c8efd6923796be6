"""Object stores and web servers, through fsspec."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from checkpoint.errors import CheckpointError, StorageError, UsageError, storage_errors
from checkpoint.storage.hub import Commits
from checkpoint.storage.interface import (
    FETCH_WHOLE,
    ReadFile,
    Storage,
    Tuning,
    WriteFile,
    check_size,
)
from checkpoint.storage.local import LocalStorage, LocalWriteFile
from checkpoint.storage.locks import thread_lock
from checkpoint.storage.pathnames import WEB_SCHEMES, is_url, scheme_of, split_query
from checkpoint.storage.s3_upload import S3Upload, copy_within_s3
from checkpoint.storage.staging_folder import remove_tree
from checkpoint.storage.uploads import Upload, as_os_errors, is_not_implemented
from checkpoint.support.cleanup import always, guarded, guarded_context

# On Hugging Face's Hub an owner's path is not a folder, and the client refuses to look at it.
_HUB_OWNER = re.compile(r"hf://((datasets|spaces)/)?[^/]*/?")
_VERSION_FIELDS = ("ETag", "etag", "generation", "size", "mtime", "created", "modify")
_TIME_FIELDS = ("mtime", "modify", "created")
_NOT_THERE = (403, 404, 410)  # A public bucket that may not be listed answers 403.
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)
_RETRY_PAUSES = (0.1, 0.2, 0.5, 1.0)

_S3 = ("s3", "s3a")
# These stores show an upload only once it is whole, need no folders, and finish a copy before they
# answer.
_KNOWN_STORES = (*_S3, "gs", "gcs")
# Azure needs no folders either, but its copies and moves return before they are done.
_AZURE = ("az", "abfs", "abfss")
# On these, one step replaces a file: Azure commits a blob's blocks at once, and the two kinds of
# FTP have the server rename an upload.
_ONE_STEP = (*_KNOWN_STORES, *_AZURE, "memory", "ftp", "sftp", "ssh")

T = TypeVar("T")


class RemoteReadFile(ReadFile):
    """A remote file, which cannot be held open. Bytes of a newer version fail the checksums."""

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
        # ETag and md5Hash depend on the content alone, so a copy has the same version.
        content = info.get("ETag") or info.get("md5Hash")
        self.version = self.size, content or (path, repr(self._version))
        self._whole: bytes | None = None

    def read(self, offset: int, size: int) -> bytes:
        with storage_errors(f"read {self.path}"), as_os_errors():
            data = self._fetch(offset, size) if size else b""
            if len(data) != size:
                raise OSError(errno.ESTALE, "it was replaced, or the server ignores byte ranges")
        return data

    def _fetch(self, offset: int, size: int) -> bytes:
        if self.size > self._fetch_whole:
            return self._storage.fetch(self.path, start=offset, end=offset + size)
        if self._whole is None:
            self._whole = self._storage.fetch(self.path)
        return self._whole[offset : offset + size] if len(self._whole) == self.size else b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def replaced(self) -> bool:
        with storage_errors(f"read {self.path}"), contextlib.suppress(FileNotFoundError):
            return list(map(self._storage.info(self.path).get, _VERSION_FIELDS)) != self._version
        return True

    def check_unchanged(self) -> None:
        with storage_errors(f"read {self.path}"):
            if self.replaced():
                raise OSError("it was replaced while it was being read")

    def close(self) -> None:
        self._whole = None


class RemoteStorage(Storage):
    tuning = Tuning(
        read_gap=1 << 20,
        batch_size=1 << 23,
        small_read=1 << 21,
        read_step=1 << 23,
        scratch_size=1 << 23,
        cheap_to_open=False,
        threads=10,  # s3fs keeps that many connections.
    )
    puts_can_arrive_late = True

    def __init__(
        self, url: str, options: Mapping[str, Any], threads: int | None = None, durable: bool = True
    ) -> None:
        self._durable = durable
        self._threads = threads or self.tuning.threads or 1
        self._scheme = scheme_of(url)
        self._query = split_query(url)[1]
        self._was_forbidden = False
        self._commits: Commits | None = None
        self.lists_folders = not self._is_web()
        self.can_share = self._scheme in _KNOWN_STORES
        # A cached listing would hide another process's saves.
        settings = {**options, "use_listings_cache": False}
        try:
            import fsspec

            if self._is_web():
                self.fs = fsspec.filesystem(self._scheme, **settings)
            else:  # The part before the path may name a host, an account or a user.
                authority = url.partition("://")[2].partition("/")[0]
                with storage_errors(f"reach {self._scheme}://{authority.rpartition('@')[2]}"):
                    self.fs = fsspec.core.url_to_fs(f"{self._scheme}://{authority}/", **settings)[0]
        except CheckpointError:
            raise
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(
                f"{url}: URLs need fsspec and its package for the scheme, such as s3fs: {error}"
            ) from None
        except Exception as error:  # Such as a login that was refused.
            raise StorageError(
                f"cannot reach the server of {self._scheme}://: {error!r}"
            ) from error
        if not (self.fs.async_impl or self._scheme == "memory"):
            # A synchronous client may have only one connection.
            self.tuning = self.tuning._replace(threads=1)

    def _name(self, path: str) -> str:
        """Return fsspec's name for a URL, because not all of its methods take the URL itself."""
        import fsspec

        if self._is_web():
            return path if "?" in path else path + self._query
        name = str(fsspec.core.strip_protocol(path))
        return self._commits.pinned(name) if self._commits else name

    def _retrying(self, request: Callable[[], T]) -> T:
        """Run a request, with retries for a web server. Other schemes' clients do their own."""
        for pause in _RETRY_PAUSES if self._is_web() else ():
            try:
                return request()
            except Exception as error:
                if not _is_transient(
                    error.__cause__ if isinstance(error, FileNotFoundError) else error
                ):
                    raise
                time.sleep(pause)
        return request()

    def fetch(self, path: str, **byte_range: int) -> bytes:
        with as_os_errors():
            return bytes(self._retrying(lambda: self.fs.cat_file(self._name(path), **byte_range)))

    def info(self, path: str) -> dict[str, Any]:
        with as_os_errors():
            try:
                return dict(self._retrying(lambda: self.fs.info(self._name(path))))
            except FileNotFoundError as error:
                # For a web server fsspec raises this for any failure, even a refused connection.
                cause, status = error.__cause__, getattr(error.__cause__, "status", 0)
                if self._is_web() and cause and status not in _NOT_THERE:
                    raise OSError(f"{type(cause).__name__}: {cause}") from cause
                self._was_forbidden |= status == 403
                raise

    def confirm_absence(self, folder: str) -> None:
        if self._was_forbidden:
            raise PermissionError(
                errno.EACCES, "the server answers 403, so it may have checkpoints"
            )

    def holds_the_same_files(self, other: Storage) -> bool:
        if not isinstance(other, RemoteStorage) or type(other.fs) is not type(self.fs):
            return False
        return bool(other.fs.storage_options == self.fs.storage_options)

    def _kind(self, path: str) -> str | None:
        try:  # fsspec's own isfile takes any failure, such as bad credentials, for "no".
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def open(self, path: str, hold: bool = True, fetch_whole: int = FETCH_WHOLE) -> ReadFile:
        return RemoteReadFile(self, path, fetch_whole)

    def read_bytes(self, path: str, limit: int) -> bytes:
        check_size(self.open(path), limit)
        return self.fetch(path)  # One request reads one version, even if its size has changed.

    def create(self, path: str) -> WriteFile:
        self.make_folder(posixpath.dirname(path))
        if self._scheme in _S3:
            return S3Upload(self.fs, self._name(path), self._threads)
        return Upload(self.fs, self._name(path))

    @guarded_context
    def put(self, path: str, scratch: str) -> Iterator[WriteFile]:
        if self._scheme in _KNOWN_STORES:
            with self.create(path) as file:
                yield file
            return
        # On other stores, opening the file may destroy the old one, so write it locally first.
        staged, name = os.path.join(scratch, os.urandom(8).hex()), self._name(path)
        self.make_folder(posixpath.dirname(path))
        with LocalWriteFile(staged, durable=False) as file:
            yield file
        with as_os_errors():
            if not self._can_rename():
                self.fs.put_file(staged, name)
                return
            try:
                self.fs.put_file(staged, name + ".ckpt-upload")
                self.fs.mv(name + ".ckpt-upload", name)
            except BaseException:
                with contextlib.suppress(Exception):
                    self.fs.rm_file(name + ".ckpt-upload")
                raise

    def check_replaceable(self, path: str) -> None:
        is_safe = self._scheme in _ONE_STEP or self._is_web()  # The latter cannot be written.
        if not is_safe and self._durable and self.is_file(path):
            raise UsageError(
                f"{path} exists, and {self._scheme}:// is not known to replace a file in one step, "
                "so a kill or a lost connection could lose both checkpoints. Save under a new "
                "name, as a manager does, or accept the risk with CheckpointOptions(durable=False)"
            )

    def _can_rename(self) -> bool:
        import fsspec

        # fsspec's default `mv` is a copy and then a delete, which is not atomic.
        return self._scheme not in _AZURE and type(self.fs).mv is not fsspec.AbstractFileSystem.mv

    @guarded_context
    def scratch_folder(self, target: str, tidy: Callable[[str], None]) -> Iterator[str]:
        folder = tempfile.mkdtemp()

        def remove() -> None:
            with contextlib.suppress(OSError):
                remove_tree(folder)

        always(remove)
        try:
            yield folder
        finally:
            remove()

    def names_in(self, folder: str) -> list[str]:
        if self._is_web() or _HUB_OWNER.fullmatch(folder):
            return []
        with contextlib.suppress(FileNotFoundError), as_os_errors():
            paths = self.fs.ls(self._name(folder), detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def sizes_in(self, folder: str) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError), as_os_errors():
            entries = self.fs.ls(self._name(folder), detail=True) if self.lists_folders else ()
            files = (entry for entry in entries if entry["type"] == "file")
            return {posixpath.basename(file["name"]): int(file["size"] or 0) for file in files}
        return {}

    def is_file(self, path: str) -> bool:
        return self._kind(path) == "file"

    def is_folder(self, path: str) -> bool:
        is_listable = self.lists_folders and not _HUB_OWNER.fullmatch(path)
        return is_listable and self._kind(path) == "directory"

    def _is_web(self) -> bool:
        return self._scheme in WEB_SCHEMES

    def modified(self, path: str) -> float:
        with as_os_errors(), contextlib.suppress(NotImplementedError):
            return float(self.fs.modified(self._name(path)).timestamp())
        # Times are only ever compared with each other, so any unit will do.
        info = self.info(path)
        with as_os_errors():
            when = next(filter(None, map(info.get, _TIME_FIELDS)), 0)
            return float(when.timestamp() if isinstance(when, datetime.datetime) else when)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), as_os_errors():
            self.fs.rm_file(self._name(path))  # Not rm, which takes brackets for a pattern.

    @guarded
    def copy(self, source: str, target: str) -> None:
        if is_url(source) and self.can_share and self._copy_in_store(source, target):
            return
        # Another store's own copy may return before it is done, so that is never used.
        holder = self if is_url(source) else LocalStorage()
        with contextlib.closing(holder.open(source, fetch_whole=0)) as file:
            self.write_copy(target, file)

    def _copy_in_store(self, source: str, target: str) -> bool:
        """Return False if this store cannot, as a zonal bucket of Google's cannot."""
        try:
            with as_os_errors():
                if self._scheme in _S3:
                    copy_within_s3(self.fs, self._name(source), self._name(target), self._threads)
                else:
                    self.fs.cp_file(self._name(source), self._name(target))
        except OSError as error:
            if not is_not_implemented(error):
                raise
            return False
        return True

    def share(self, source: str, target: str) -> bool:
        try:
            return self._copy_in_store(source, target)
        except PermissionError:  # Credentials may allow writing without reading.
            return False

    def for_one_read(self) -> Storage:
        if self._scheme == "hf":
            self._commits = Commits(self.fs)
        return self

    def make_folder(self, folder: str) -> None:
        if self._is_web():
            raise PermissionError(errno.EROFS, "a web address can only be read")
        if self._scheme not in (*_KNOWN_STORES, *_AZURE, "memory"):
            with as_os_errors():
                if not self.is_folder(folder):
                    self.fs.makedirs(self._name(folder), exist_ok=True)

    def sync_folder(self, folder: str) -> None:
        pass

    def lock(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return thread_lock(folder)  # Stores have no locks, so this orders only our own threads.

    def same_place(self, first: str, second: str) -> bool:
        return posixpath.normpath(self._name(first)) == posixpath.normpath(self._name(second))


def _is_transient(error: BaseException | None) -> bool:
    """Tell whether asking a web server again may help."""
    import aiohttp

    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in _WORTH_RETRYING
    is_lost = isinstance(error, aiohttp.ClientError | TimeoutError | ConnectionError)
    return is_lost and not isinstance(error, aiohttp.ClientSSLError)
