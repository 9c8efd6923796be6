"""A compressed stream as a file that can be read at any place."""

from __future__ import annotations

import io
import tempfile

from checkpoint.errors import over_limit, storage_errors
from checkpoint.formats.common.streams import blaming
from checkpoint.storage import ReadFile, system

# Weights hardly compress, but a small file may well be all zeros.
ALWAYS_ALLOWED, MAX_RATIO = 1 << 28, 100
_STEP = 1 << 20


class Allowance:
    """How much may be inflated from one file, including what is compressed again inside it."""

    def __init__(self, file: ReadFile) -> None:
        self._path, self._spent = file.path, 0
        self._limit = max(ALWAYS_ALLOWED, MAX_RATIO * file.size)

    def check(self, size: int) -> None:
        if self._spent + size > self._limit:
            error = over_limit("it", None, self._limit, "bytes once inflated")
            raise error.in_file(self._path, "Unpack it first")

    def spend(self, size: int) -> None:
        self.check(size)
        self._spent += size


class Inflated(ReadFile):
    """The content of a stream, in a temporary file that has no name."""

    def __init__(self, stream: io.BufferedIOBase, outer: ReadFile, allowance: Allowance) -> None:
        self.path, self.size, self._outer = outer.path, 0, outer
        with storage_errors(f"unpack {self.path} in {tempfile.gettempdir()} (see TMPDIR)"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                while data := self._next(stream):
                    allowance.spend(len(data))
                    self.size += self._file.write(data)
                self._file.flush()
            except BaseException:
                self.close()
                raise

    def _next(self, stream: io.BufferedIOBase) -> bytes:
        with blaming(self.path, "its compressed data, which is damaged or was cut short"):
            return stream.read(_STEP)

    def read(self, offset: int, size: int) -> bytes:
        self.read_into(offset, memoryview(buffer := bytearray(size)))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with storage_errors(f"read {self.path}"):
            if self._file.closed:
                raise OSError("it has been closed")
            while buffer:
                count = system.read_into_at(self._file.fileno(), buffer[: 1 << 30], offset)
                if not count:
                    raise OSError("its unpacked copy ends early")
                buffer, offset = buffer[count:], offset + count

    def replaced(self) -> bool:
        return self._outer.replaced()

    def close(self) -> None:
        self._file.close()
