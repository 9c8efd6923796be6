"""Writing one file through fsspec."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from checkpoint.storage.interface import Bytes, WriteFile
from checkpoint.support.cleanup import always

_PART_SIZE = 1 << 24
_MAX_PARTS = 9000  # S3 allows 10,000 to an upload.
_STEP = 1 << 22
_CHANGED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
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


class Upload(WriteFile):
    """A multipart upload, which holds one part in memory. All parts but the last are one size."""

    in_order = True

    def __init__(self, fs: Any, path: str, put_small: Callable[[bytes], None] | None) -> None:
        """`put_small`, if there is one, writes a file that turns out to be smaller than a part."""
        super().__init__()
        self._fs, self._path, self._put_small = fs, path, put_small
        self._part_size = _PART_SIZE
        self._file: Any = None
        self._held = bytearray()
        self._size = 0
        always(self.abandon)

    def reserve(self, offset: int, size: int) -> None:
        if self._file is None:
            self._part_size = max(self._part_size, (offset + size) // _MAX_PARTS >> 20 << 20)
            if offset + size >= self._part_size:
                self._put_small = None

    def write(self, offset: int, *pieces: Bytes) -> None:
        assert offset == self._size
        self._size += sum(map(len, pieces))
        if self._put_small and self._size < self._part_size:
            self._held += b"".join(pieces)
            return
        held, self._held = self._held, bytearray()
        with as_os_errors():
            if self._file is None:
                self._file = self._fs.open(self._path, "wb", self._part_size)
            position = offset - len(held)
            for piece in [memoryview(held), *(memoryview(each) for each in pieces)]:
                while piece:  # fsspec sends all that it has once that is a part or more.
                    size = min(len(piece), _STEP, self._part_size - position % self._part_size)
                    self._file.write(piece[:size])
                    piece, position = piece[size:], position + size

    def written(self, offset: int, size: int) -> None:
        pass

    def finish(self) -> None:
        try:
            self.write(self._size)
            with as_os_errors():
                if self._file is not None:
                    self._file.close()
                elif self._put_small:
                    self._put_small(bytes(self._held))
            self._file, self._held = None, bytearray()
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
            self._file = None


def put_on_s3(fs: Any, path: str, data: bytes) -> None:
    """Put an object on the condition that the one we saw is still there.

    The client retries a request whose connection drops, and the first may still arrive, after any
    number of newer puts. With the condition the store refuses it.
    """
    for _ in range(3):
        try:
            version = fs.info(path).get("ETag")
        except FileNotFoundError:
            version = None
        try:
            fs.pipe_file(path, data, **{"IfMatch": version} if version else {"IfNoneMatch": "*"})
            return
        except Exception as error:
            cause: Any = error.__cause__ or error
            code = (getattr(cause, "response", None) or {}).get("Error", {}).get("Code")
            if code in ("NotImplemented", "501") or "ParamValidation" in type(cause).__name__:
                break  # The server, or an old client, knows no conditions.
            if code not in _CHANGED:  # Our own first request may be what changed it.
                raise
    fs.pipe_file(path, data)
