"""A local copy of what a restore downloads to verify, so that it is not downloaded twice."""

from __future__ import annotations

import bisect
import contextlib
import threading
from typing import IO

from checkpoint.storage import system
from checkpoint.storage.interface import Bytes, ReadFile, Tuning

_LEAVE_FREE = 1 << 30


class Spool:
    """One unnamed temporary file that holds the downloaded ranges of all a checkpoint's files."""

    def __init__(self, tuning: Tuning) -> None:
        self.is_keeping = False
        self._is_needed = not tuning.cheap_to_open  # On a disk, the page cache does this job.
        self._file: IO[bytes] | None = None
        self._size = 0
        self._lock = threading.Lock()

    def around(self, file: ReadFile) -> ReadFile:
        return _SpooledFile(file, self) if self._is_needed else file

    def keep(self, data: Bytes) -> int | None:
        """Append data and return its position in the spool, or None if there is no room for it."""
        import shutil
        import tempfile

        with contextlib.suppress(OSError):
            folder = tempfile.gettempdir()
            if system.is_in_memory(folder) or shutil.disk_usage(folder).free < _LEAVE_FREE:
                return None
            with self._lock:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                position, self._size = self._size, self._size + len(data)
            if system.write_at(self._file.fileno(), [data], position) == len(data):
                return position
        return None

    def read_into(self, position: int, buffer: memoryview) -> bool:
        with contextlib.suppress(OSError):
            if self._file:
                return system.read_into_at(self._file.fileno(), buffer, position) == len(buffer)
        return False

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.is_keeping = None, False


class _SpooledFile(ReadFile):
    def __init__(self, file: ReadFile, spool: Spool) -> None:
        self.path, self.size, self.version = file.path, file.size, file.version
        self._file, self._spool = file, spool
        self._kept: list[tuple[int, int, int]] = []  # Start, stop and place in the spool; sorted.
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        if self._piece_at(offset) and self._recall(offset, memoryview(buffer := bytearray(size))):
            return bytes(buffer)
        return self._download(offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not self._recall(offset, buffer):
            buffer[:] = self._download(offset, len(buffer))

    def _download(self, offset: int, size: int) -> bytes:
        data = self._file.read(offset, size)
        if size and self._spool.is_keeping and (position := self._spool.keep(data)) is not None:
            with self._lock:
                bisect.insort(self._kept, (offset, offset + size, position))
        return data

    def _piece_at(self, offset: int) -> tuple[int, int, int] | None:
        with self._lock:
            place = bisect.bisect_left(self._kept, (offset + 1,))
            # A batch of small tensors may extend past a later piece, so check the last two.
            return next((p for p in self._kept[max(place - 2, 0) : place] if p[1] > offset), None)

    def _recall(self, offset: int, buffer: memoryview) -> bool:
        while buffer:
            if (piece := self._piece_at(offset)) is None:
                return False
            start, stop, position = piece
            if not self._spool.read_into(position + offset - start, buffer[: stop - offset]):
                return False
            buffer, offset = buffer[stop - offset :], stop
        return True

    def replaced(self) -> bool:
        return self._file.replaced()

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def close(self) -> None:
        self._kept = []
        self._file.close()
