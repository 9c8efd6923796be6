"""Writing one file through fsspec."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from typing import Any

from checkpoint.storage.interface import Bytes, WriteFile
from checkpoint.support.cleanup import always

_PART_SIZE = 1 << 24
_STEP = 1 << 22
# S3 allows 10,000 parts of 5 GiB each. A tenth of them is left for a file that outgrows its plan.
MAX_PARTS, PLANNED_PARTS, MAX_PART_SIZE = 10_000, 9000, 5 << 30


def part_size(least: int, size: int) -> int:
    """Return the size, in whole MiB, of the parts of a file."""
    if size > MAX_PARTS * MAX_PART_SIZE:
        raise OSError(
            errno.EFBIG,
            f"it has {size:,} bytes, and one upload can have {MAX_PARTS * MAX_PART_SIZE:,}. "
            "Give max_shard_size",
        )
    return min(max(least, -(-size // (PLANNED_PARTS << 20)) << 20), MAX_PART_SIZE)


def is_not_implemented(error: BaseException | None) -> bool:
    """Tell whether an error or its cause says that the store or its client has no such request."""
    while error is not None:
        if isinstance(error, NotImplementedError) or error_code(error) in ("NotImplemented", "501"):
            return True
        error = error.__cause__
    return False


def error_code(error: BaseException) -> str | None:
    """Return S3's name for an error of botocore."""
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn the errors of any client library into `OSError`s, as the storage interface promises."""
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

    def __init__(self, fs: Any, path: str) -> None:
        super().__init__()
        self._fs, self._path = fs, path
        self._part_size = _PART_SIZE
        self._file: Any = None
        self._size = 0
        always(self.abandon)

    def reserve(self, offset: int, size: int) -> None:
        if self._file is None:
            self._part_size = part_size(self._part_size, offset + size)

    def reserve_about(self, size: int) -> None:
        self.reserve(0, size)

    def write(self, offset: int, *pieces: Bytes) -> None:
        assert offset == self._size
        with as_os_errors():
            if self._file is None:
                self._file = self._fs.open(self._path, "wb", self._part_size)
            for piece in [memoryview(each) for each in pieces]:
                while piece:  # fsspec uploads its whole buffer once that reaches the part size.
                    size = min(len(piece), _STEP, self._part_size - self._size % self._part_size)
                    self._file.write(piece[:size])
                    piece, self._size = piece[size:], self._size + size

    def written(self, offset: int, size: int) -> None:
        pass

    def finish(self) -> None:
        try:
            self.write(self._size)
            with as_os_errors():
                self._file.close()
            self._file = None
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
